//! Sprig's functions for regular expressions.
//!
//! One search takes at most the pattern's size times the input's length, so that product is bounded. Finding every
//! match repeats the search, so the clock is read after each.

use gotmpl::Value;
use stallage_api::secrets::{MAX_REGEXP_SIZE, compile_regexp};

use super::functions::{ARGUMENTS, string};
use super::meter::{Meter, Outcome, affordable};

/// For each further such length of input, the pattern must be smaller.
const SHORT_INPUT: usize = 16 << 10;

pub(super) fn call(name: &str, arguments: &[Value], meter: &Meter) -> Outcome<Value> {
    let [Value::String(pattern), Value::String(input), rest @ ..] = arguments else { return Err(ARGUMENTS) };
    let size = MAX_REGEXP_SIZE / input.len().div_ceil(SHORT_INPUT).max(1);
    let pattern = compile_regexp(pattern, size)
        .map_err(|_| "the regular expression is invalid, or too large for an input of this length")?;
    let limit = |count: &i64| usize::try_from(*count).unwrap_or(usize::MAX);
    match (name, rest) {
        ("regexMatch", []) => Ok(Value::Bool(pattern.is_match(input))),
        ("regexFind", []) => Ok(string(pattern.find(input).map_or("", |found| found.as_str()))),
        ("regexFindAll", [Value::Int(count)]) => {
            list(pattern.find_iter(input).take(limit(count)).map(|found| found.as_str()), meter)
        }
        ("regexSplit", [Value::Int(count)]) => list(pattern.splitn(input, limit(count)), meter),
        ("regexReplaceAll" | "regexReplaceAllLiteral", [Value::String(new)]) => {
            let new = if name == "regexReplaceAll" { new.to_string() } else { new.replace('$', "$$") };
            let (mut output, mut end, groups) = (String::new(), 0, new.matches('$').count());
            for captures in pattern.captures_iter(input) {
                let Some(found) = captures.get(0) else { continue };
                meter.check_time()?;
                affordable(groups, found.len())?;
                output.push_str(&input[end..found.start()]);
                captures.expand(&new, &mut output);
                affordable(1, output.len())?;
                end = found.end();
            }
            Ok(string(output + &input[end..]))
        }
        _ => Err(ARGUMENTS),
    }
}

fn list<'a>(parts: impl Iterator<Item = &'a str>, meter: &Meter) -> Outcome<Value> {
    let items = parts
        .enumerate()
        .map(|(index, part)| meter.check_time().and(affordable(index, 16)).map(|()| string(part)));
    items.collect::<Outcome<_>>().map(Value::List)
}
