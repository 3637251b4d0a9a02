//! Regular expressions, read as Go reads them.

use std::ops::Deref;

use regex::{Regex, RegexBuilder};

use crate::RegexpError;
use crate::regexp::Cost;

/// The bytes that a pattern may compile to.
const MAX_SIZE: usize = 1 << 20;
const MAX_LENGTH: usize = 2048;

/// Compiles the patterns of one object, which share a limit on the time that this takes.
#[derive(Debug, Default)]
pub struct Regexps {
    spent: u64,
}

impl Regexps {
    /// As in Go, `\w`, `\d`, `\s`, `\b` and their capitals are ASCII.
    pub fn compile(&mut self, pattern: &str) -> Result<Regexp, RegexpError> {
        if pattern.len() > MAX_LENGTH {
            return Err(RegexpError::Limit("a regular expression has at most 2048 bytes: shorten it"));
        }
        let pattern = with_ascii_classes(pattern);
        let cost = Cost::of(&pattern)?;
        cost.charge(&mut self.spent)?;
        Ok(Regexp { regex: RegexBuilder::new(&pattern).size_limit(cost.size_limit(MAX_SIZE)).build()?, cost })
    }
}

/// A compiled pattern.
#[derive(Debug)]
pub struct Regexp {
    regex: Regex,
    cost: Cost,
}

impl Regexp {
    /// Refuses an `input` that one search could take long over. Call it unless the input is known to be short.
    pub fn check_search(&self, input: &str) -> Result<(), &'static str> {
        self.cost.check_search(input)
    }
}

impl Deref for Regexp {
    type Target = Regex;

    fn deref(&self) -> &Regex {
        &self.regex
    }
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
            assert_eq!(Regexps::default().compile(pattern).unwrap().is_match(text), matches, "{pattern}");
        }
    }

    #[test]
    fn a_refusal_names_the_limit() {
        for (pattern, expected) in [
            ("a".repeat(2049), "at most 2048 bytes"),
            (format!("a{}", "*".repeat(2000)), "more than 100 deep"),
            ("(?:a{1000}){1000}".into(), "compiled size"),
            (format!("{}(?:a{{1000}}){{20}}", "()".repeat(500)), "many groups"),
        ] {
            let message = Regexps::default().compile(&pattern).unwrap_err().to_string();
            assert!(message.contains(expected), "{expected}: {message}");
        }
    }
}
