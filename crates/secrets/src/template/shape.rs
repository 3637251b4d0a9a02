//! How deep and how large a template is, found before it is parsed.
//!
//! The engine's parser recurses for each `else if` without counting it, and its tree takes hundreds of times the
//! source. This scan does not recurse. It reads a source as the engine's lexer does, wherever that accepts it.
//! It also refuses blocks that do not pair up, where the engine would drop the rest of the text without a word.

use crate::failure::Failure;

const MAX_SOURCE_KIB: usize = 256;
/// Blocks and parentheses within one another.
const MAX_NESTING: usize = 64;
/// The same, with a level for each `else if` and `else with` too.
const MAX_DEPTH: usize = 200;
const MAX_TOKENS: usize = 16_000;

/// Returns how many tokens the actions of `source` have, unless it is beyond a limit.
pub(super) fn measure(source: &str) -> Result<usize, Failure> {
    if source.len() > MAX_SOURCE_KIB << 10 {
        return Err(Failure::invalid(format!(
            "the template is over {MAX_SOURCE_KIB} KiB: split it into several"
        )));
    }
    let mut scan = Scan { rest: source, blocks: Vec::new(), tokens: 0 };
    while let Some((_, action)) = scan.rest.split_once("{{") {
        scan.rest = action;
        scan.action().map_err(|why| {
            let line = source[..source.len() - action.len()].matches('\n').count() + 1;
            Failure::invalid(format!("line {line}: {why}"))
        })?;
    }
    if !scan.blocks.is_empty() {
        return Err(Failure::invalid(
            "the template ends inside an if, range or with: close it with {{ end }}",
        ));
    }
    Ok(scan.tokens)
}

struct Scan<'a> {
    rest: &'a str,
    blocks: Vec<Block>,
    tokens: usize,
}

/// An `if`, `range` or `with` that is open.
struct Block {
    /// One, and one for each `else if` and `else with`.
    levels: usize,
    /// Whether its plain `else` has begun.
    is_in_last_branch: bool,
}

impl Scan<'_> {
    /// Reads from after `{{` to after `}}`.
    fn action(&mut self) -> Result<(), String> {
        let untrimmed = self.rest.strip_prefix('-').filter(|rest| rest.starts_with([' ', '\t', '\r', '\n']));
        self.rest = untrimmed.unwrap_or(self.rest).trim_start();
        if let Some(comment) = self.rest.strip_prefix("/*") {
            self.rest = comment.split_once("*/").map_or("", |(_, rest)| rest);
            return Ok(());
        }
        let (keyword, rest) = split_word(self.rest);
        match (keyword, split_word(rest.trim_start()).0) {
            ("if" | "range" | "with", _) => self.blocks.push(Block { levels: 1, is_in_last_branch: false }),
            ("else", next) => {
                let block = self.blocks.last_mut().filter(|block| !block.is_in_last_branch);
                let block =
                    block.ok_or("this else has no if, range or with, or follows its last else: remove it")?;
                block.is_in_last_branch = !matches!(next, "if" | "with");
                block.levels += usize::from(!block.is_in_last_branch);
            }
            ("end", _) => _ = self.blocks.pop().ok_or("this end has no if, range or with: remove it")?,
            ("define" | "template" | "block", _) => return Err(NO_CALLS.into()),
            _ => {}
        }
        let (mut parentheses, mut deepest) = (0_usize, 0);
        self.tokens += 2;
        while let Some(first) = self.token() {
            self.tokens += 1;
            match first {
                '(' => parentheses += 1,
                ')' => parentheses = parentheses.saturating_sub(1),
                _ => {}
            }
            deepest = deepest.max(parentheses);
        }
        self.check(deepest)
    }

    /// Passes over the action's next token, and returns its first character.
    fn token(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start();
        if let Some(rest) = self.rest.strip_prefix("}}") {
            self.rest = rest;
            return None;
        }
        let mut letters = self.rest.chars();
        let first = letters.next()?;
        match first {
            '`' => drop(letters.find(|letter| *letter == '`')),
            '"' => {
                while letters.find(|letter| matches!(letter, '"' | '\\')) == Some('\\') {
                    letters.next();
                }
            }
            '\'' => {
                // The first character is never the end, even if it is a quote.
                if letters.next() == Some('\\') {
                    letters.next();
                }
                letters.find(|letter| *letter == '\'');
            }
            _ if matches!(first, '.' | '$') || is_in_word(first) => {
                letters = split_word(letters.as_str()).1.chars();
            }
            _ => {}
        }
        self.rest = letters.as_str();
        Some(first)
    }

    fn check(&self, parentheses: usize) -> Result<(), String> {
        if self.blocks.len() + parentheses > MAX_NESTING {
            Err(format!(
                "the template nests blocks and parentheses more than {MAX_NESTING} deep: keep parts in variables"
            ))
        } else if self.blocks.iter().map(|block| block.levels).sum::<usize>() + parentheses > MAX_DEPTH {
            Err(format!(
                "the template is more than {MAX_DEPTH} levels deep, with one for each else if and else with: look the \
                 value up in a dict, or end the chain and begin another"
            ))
        } else if self.tokens > MAX_TOKENS {
            Err(format!(
                "the template's actions have more than {MAX_TOKENS} words and signs: use range, or split it into several"
            ))
        } else {
            Ok(())
        }
    }
}

pub(super) const NO_CALLS: &str =
    "Stallage does not implement the actions define, template and block: write the text in place";

fn is_in_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

fn split_word(text: &str) -> (&str, &str) {
    text.split_at(text.find(|letter| !is_in_word(letter)).unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_hides_a_chain() {
        for link in [
            "{{else if .a}}",
            "{{- else\nwith(.a) -}}",
            "{{\u{a0}else\u{2003}if.a}}",
            r#"{{else if "}}{{end}}"}}"#,
            r#"{{else if "\"}}{{end}}\\"}}"#,
            "{{else if `}}{{end}}\\`}}",
            r#"{{else if '"'}}"#,
            r"{{else if eq ''' '\'' '`'}}",
            r#"{{else if .a}}{{/*/ }}{{end}} " */}}"#,
            "{{else if .a}}{{- /* {{end}} */ -}}\"{{end_}}{{ .end }}",
            "{{else if .a}}{{if .a}}{{end}}",
        ] {
            let chain = |links: usize| format!("{{{{if .a}}}}{}{{{{end}}}}", link.repeat(links));
            gotmpl::Template::new("").parse(&chain(3)).unwrap();
            measure(&chain(190).repeat(2)).unwrap();
            assert!(measure(&chain(200)).unwrap_err().to_string().contains("200 levels deep"), "{link}");
        }
    }

    #[test]
    fn blocks_must_pair_up() {
        for (source, reason) in [
            ("{{if .a}}x{{end}}\n{{end}}y", "line 2: this end has no if"),
            ("a{{else}}b", "line 1: this else has no if"),
            ("{{if .a}}{{else}}{{else if .b}}{{end}}", "follows its last else"),
            ("{{with .a}}{{if .b}}{{end}}x", "ends inside an if, range or with"),
        ] {
            assert!(measure(source).unwrap_err().to_string().contains(reason), "{source}");
        }
        measure("{{if .a}}{{range .}}{{else}}{{end}}{{else if .b}}{{- else -}}{{end}}").unwrap();
    }

    #[test]
    fn text_and_strings_are_not_counted() {
        let noise = "(else if ".repeat(5000);
        assert_eq!(measure(&format!("{noise}{{{{ print `{noise}` $a.b }}}}{{{{/* {noise} */}}}}")), Ok(6));
    }
}
