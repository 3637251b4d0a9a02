//! Regular expressions, read as Go reads them.

use regex::{Regex, RegexBuilder};

/// The bytes that a pattern of a spec may compile to.
pub const MAX_REGEXP_SIZE: usize = 1 << 20;
const MAX_LENGTH: usize = 2048;

/// Compiles `pattern` to at most `size` bytes. As in Go, `\w`, `\d`, `\s`, `\b` and their capitals are ASCII.
///
/// # Errors
///
/// The cause, in one line that does not quote the pattern.
pub fn compile_regexp(pattern: &str, size: usize) -> Result<Regex, String> {
    if pattern.len() > MAX_LENGTH {
        return Err(format!("a regular expression has at most {MAX_LENGTH} bytes"));
    }
    RegexBuilder::new(&with_ascii_classes(pattern)).size_limit(size).build().map_err(|error| {
        error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
    })
}

/// Classes nest, so each replacement also holds between brackets.
fn with_ascii_classes(pattern: &str) -> String {
    let (mut ascii, mut letters) = (String::new(), pattern.chars());
    while let Some(letter) = letters.next() {
        let escaped = if letter == '\\' { letters.next() } else { None };
        match escaped {
            Some('w') => ascii.push_str("[0-9A-Za-z_]"),
            Some('W') => ascii.push_str("[^0-9A-Za-z_]"),
            Some('d') => ascii.push_str("[0-9]"),
            Some('D') => ascii.push_str("[^0-9]"),
            Some('s') => ascii.push_str(r"[\t\n\f\r ]"),
            Some('S') => ascii.push_str(r"[^\t\n\f\r ]"),
            Some('b') => ascii.push_str(r"(?-u:\b)"),
            Some('B') => ascii.push_str(r"(?-u:\B)"),
            _ => ascii.extend(std::iter::once(letter).chain(escaped)),
        }
    }
    ascii
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_ascii_and_all_else_is_unicode() {
        for (pattern, text, matches) in [
            (r"^app/\w{1,32}$", "app/db_1", true),
            (r"^[\w-.]{1,253}$", "a-b.c", true),
            (r"\w", "é", false),
            (r"^\W\D\S$", "é٣\u{a0}", true),
            (r"[\d\s]", "٣\u{a0}\x0b", false),
            (r"^[^\W_]+$", "a1", true),
            (r"\bdb\b", "édbé", true),
            (r"a\B", "aé", false),
            (r"^\\w$", r"\w", true),
            (r"^.\pL$", "éé", true),
        ] {
            assert_eq!(
                compile_regexp(pattern, MAX_REGEXP_SIZE).unwrap().is_match(text),
                matches,
                "{pattern}"
            );
        }
    }
}
