//! What a regular expression would cost, found from its syntax before any of that is paid.
//!
//! The library limits only the compiled size. Before that limit applies, it folds the case of a class one character at
//! a time, which takes milliseconds for a wide range. Afterwards, a search takes the pattern's size times the length of
//! the input, and memory for each group in each state.

use regex_syntax::ast::parse::ParserBuilder;
use regex_syntax::ast::{
    Ast, ClassBracketed, ClassSet, ClassSetItem, ErrorKind, Flag, Flags, RepetitionKind, RepetitionRange,
    Span,
};
use regex_syntax::hir::{Class, HirKind};

const MAX_NESTING: u32 = 100;
/// How many characters there are. The cost of translating is counted in characters folded.
const ALL: u64 = 0x11_0000;
const LOOK_UP: u64 = 50_000;
const MAX_FOR_PATTERN: u64 = 8 * ALL;
const MAX_FOR_OBJECT: u64 = 32 * ALL;
const MAX_STEPS: u64 = 100_000_000;

/// Why a regular expression is not used. It does not quote the pattern.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RegexpError {
    /// It is not a regular expression.
    #[error("{0}")]
    Syntax(String),
    /// It is beyond the limit that the text names.
    #[error("{0}")]
    Limit(&'static str),
}

impl From<regex::Error> for RegexpError {
    fn from(error: regex::Error) -> Self {
        if let regex::Error::CompiledTooBig(_) = error {
            return Self::Limit(
                "the regular expression is over the limit on its compiled size, which is 1 MiB (10 in a Template), or \
                 less with many groups: write + or a smaller count for {n,m}, above all after a \\p class, and \
                 (?:…) for a group that need not capture",
            );
        }
        Self::Syntax(
            error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").into(),
        )
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cost {
    translation: u64,
    steps_per_byte: u64,
    groups: u64,
}

impl Cost {
    /// Refuses a pattern that would take long to translate.
    pub(crate) fn of(pattern: &str) -> Result<Self, RegexpError> {
        let parsed = ParserBuilder::new().nest_limit(MAX_NESTING).build().parse(pattern);
        let tree = parsed.map_err(|error| match error.kind() {
            ErrorKind::NestLimitExceeded(_) => RegexpError::Limit(
                "the regular expression nests groups, classes and repetitions more than 100 deep: flatten it",
            ),
            kind => RegexpError::Syntax(kind.to_string()),
        })?;
        let mut survey = Survey { pattern, ignores_case: false, translation: 0, groups: 0 };
        let states = survey.states(&tree);
        let Survey { translation, groups, .. } = survey;
        if translation > MAX_FOR_PATTERN {
            return Err(RegexpError::Limit(
                "the regular expression ignores case in classes that add up to more than 8 times all of Unicode, or has \
                 over 170 \\p classes: put (?i:…) around the letters alone, or use narrower classes",
            ));
        }
        Ok(Self { translation, steps_per_byte: states.saturating_mul(1 + groups / 8), groups })
    }

    /// Adds to what the patterns of one object have `spent`.
    pub(crate) fn charge(self, spent: &mut u64) -> Result<(), RegexpError> {
        *spent += self.translation;
        if *spent > MAX_FOR_OBJECT {
            return Err(RegexpError::Limit(
                "each of the object's regular expressions that ignores case or has \\p classes takes time, and together \
                 they cover more than 32 times all of Unicode: use narrower classes, or split the object",
            ));
        }
        Ok(())
    }

    /// The bytes that the pattern may compile to, such that a search takes at most 4 times `most`.
    pub(crate) fn size_limit(self, most: usize) -> usize {
        most.min(4 * most / usize::try_from(self.groups + 1).unwrap_or(usize::MAX))
    }

    /// Refuses one search of `input` that could take more than about a second.
    pub(crate) fn check_search(self, input: &str) -> Result<(), &'static str> {
        if self.steps_per_byte.saturating_mul(input.len() as u64) > MAX_STEPS {
            return Err(
                "the regular expression is too large for an input of this length, since a search could take over 100 \
                 million steps: use smaller counts in {n,m}, or a shorter input",
            );
        }
        Ok(())
    }
}

/// A walk over a tree whose depth the parser has limited.
struct Survey<'a> {
    pattern: &'a str,
    /// Once set it stays so, which errs on the safe side.
    ignores_case: bool,
    translation: u64,
    groups: u64,
}

impl Survey<'_> {
    /// How many states of `tree` a search can be in at once.
    fn states(&mut self, tree: &Ast) -> u64 {
        let inner = match tree {
            Ast::Concat(all) => self.sum(&all.asts),
            Ast::Alternation(all) => self.sum(&all.asts),
            Ast::Group(group) => {
                self.note(group.flags());
                self.groups += u64::from(group.is_capturing());
                self.states(&group.ast)
            }
            Ast::Repetition(repetition) => {
                let times = match repetition.op.kind {
                    RepetitionKind::Range(
                        RepetitionRange::Exactly(most)
                        | RepetitionRange::AtLeast(most)
                        | RepetitionRange::Bounded(_, most),
                    ) => most.max(1),
                    _ => 1,
                };
                self.states(&repetition.ast).saturating_mul(times.into())
            }
            Ast::Flags(set) => {
                self.note(Some(&set.flags));
                0
            }
            Ast::ClassBracketed(class) => {
                self.bracketed(class);
                0
            }
            Ast::ClassUnicode(class) => {
                self.translation += LOOK_UP;
                self.named(&class.span, class.is_negated());
                0
            }
            Ast::Empty(_) | Ast::Literal(_) | Ast::Dot(_) | Ast::Assertion(_) | Ast::ClassPerl(_) => 0,
        };
        inner.saturating_add(1)
    }

    fn sum(&mut self, trees: &[Ast]) -> u64 {
        trees.iter().map(|tree| self.states(tree)).fold(0, u64::saturating_add)
    }

    fn note(&mut self, flags: Option<&Flags>) {
        self.ignores_case |= flags.and_then(|flags| flags.flag_state(Flag::CaseInsensitive)) == Some(true);
    }

    /// Pays for folding a class of `width` characters, which comes before its negation. Returns the width after both.
    fn fold(&mut self, width: u64, is_negated: bool) -> u64 {
        let width = width.min(ALL);
        self.translation += if self.ignores_case { width } else { 0 };
        if is_negated { ALL } else { width }
    }

    fn bracketed(&mut self, class: &ClassBracketed) -> u64 {
        let width = self.set(&class.kind);
        self.fold(width, class.negated)
    }

    fn set(&mut self, set: &ClassSet) -> u64 {
        match set {
            ClassSet::Item(item) => self.item(item),
            ClassSet::BinaryOp(operation) => {
                let (left, right) = (self.set(&operation.lhs), self.set(&operation.rhs));
                self.fold(left, false) + self.fold(right, false)
            }
        }
    }

    fn item(&mut self, item: &ClassSetItem) -> u64 {
        match item {
            ClassSetItem::Empty(_) | ClassSetItem::Literal(_) => 1,
            ClassSetItem::Range(range) => u64::from(range.end.c).abs_diff(range.start.c.into()) + 1,
            ClassSetItem::Ascii(class) => self.fold(128, class.negated),
            ClassSetItem::Unicode(class) => {
                self.translation += LOOK_UP;
                self.named(&class.span, class.is_negated())
            }
            ClassSetItem::Perl(class) => self.named(&class.span, class.negated),
            ClassSetItem::Bracketed(class) => self.bracketed(class),
            ClassSetItem::Union(union) => union.items.iter().map(|item| self.item(item)).sum(),
        }
    }

    /// A class such as `\p{Greek}`. It is looked up only if its width can still matter.
    fn named(&mut self, span: &Span, is_negated: bool) -> u64 {
        if !self.ignores_case || self.translation > MAX_FOR_PATTERN {
            return ALL;
        }
        let class = regex_syntax::parse(&self.pattern[span.start.offset..span.end.offset]).ok();
        let width = match class.as_ref().map(regex_syntax::hir::Hir::kind) {
            Some(HirKind::Class(Class::Unicode(class))) => class.iter().map(|range| range.len() as u64).sum(),
            _ => 1,
        };
        self.fold(if is_negated { ALL - width } else { width }, is_negated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_wide_class_is_paid_for() {
        for class in [
            r"[\x{0}-\x{10ffff}]",
            r"[^\x{0}-\x{10fffe}]",
            r"\p{Any}",
            r"\P{Any}",
            r"[a\P{Greek}]",
            r"[a[^b]]",
            r"[a[:^alpha:]]",
            r"[a\W]",
            r"[a&&[^b]]",
        ] {
            let many = class.repeat(9);
            for pattern in [format!("(?i){many}"), format!("(?si:{many})"), format!("a|(b(?i)(?:{many}))")] {
                assert!(Cost::of(&pattern).unwrap_err().to_string().contains("ignores case"), "{pattern}");
            }
            Cost::of(&many).unwrap();
        }
    }

    #[test]
    fn patterns_that_people_write_fit_many_times_in_an_object() {
        for pattern in
            [r"(?i)^[\p{L}\p{N}_-]+\.\p{L}+$", r"(?i)^prod/[^/]+/([a-z0-9-]{1,63})$", r"(?i)[\W_]+"]
        {
            let (cost, mut spent) = (Cost::of(pattern).unwrap(), 0);
            (0..24).for_each(|_| cost.charge(&mut spent).unwrap());
            cost.check_search(&"a".repeat(1 << 20)).unwrap();
        }
    }
}
