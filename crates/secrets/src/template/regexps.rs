//! Sprig's functions for regular expressions.
//!
//! One search is bounded before it begins. Finding every match repeats the search, so the clock is read after each.

use gotmpl::Value;
use stallage_api::RegexpError;
use stallage_api::secrets::{Regexp, Regexps};

use super::functions::{ARGUMENTS, string};
use super::meter::{ITEM, Meter, Outcome, affordable};

pub(super) fn call(name: &str, arguments: &[Value], meter: &Meter) -> Outcome<Value> {
    let [Value::String(pattern), Value::String(input), rest @ ..] = arguments else { return Err(ARGUMENTS) };
    // A loop may compile a pattern many times, so the clock limits their sum.
    let pattern = Regexps::default().compile(pattern).map_err(|error| match error {
        RegexpError::Syntax(_) => "the regular expression is invalid",
        RegexpError::Limit(limit) => limit,
    })?;
    pattern.check_search(input)?;
    let limit = |count: &i64| usize::try_from(*count).unwrap_or(usize::MAX);
    match (name, rest) {
        ("regexMatch", []) => Ok(Value::Bool(pattern.is_match(input))),
        ("regexFind", []) => Ok(string(pattern.find(input).map_or("", |found| found.as_str()))),
        ("regexFindAll", [Value::Int(count)]) => {
            list(pattern.find_iter(input).take(limit(count)).map(|found| found.as_str()), meter)
        }
        ("regexSplit", [Value::Int(count)]) => list(pattern.splitn(input, limit(count)), meter),
        ("regexReplaceAll", [Value::String(new)]) => replace_all(&pattern, input, new, meter).map(string),
        ("regexReplaceAllLiteral", [Value::String(new)]) => {
            replace_all(&pattern, input, &new.replace('$', "$$"), meter).map(string)
        }
        _ => Err(ARGUMENTS),
    }
}

pub(super) fn replace_all(pattern: &Regexp, input: &str, new: &str, meter: &Meter) -> Outcome<String> {
    let (mut output, mut end, groups) = (String::new(), 0, new.matches('$').count());
    for captures in pattern.captures_iter(input) {
        let Some(found) = captures.get(0) else { continue };
        meter.check_time()?;
        affordable(groups, found.len())?;
        output.push_str(&input[end..found.start()]);
        captures.expand(new, &mut output);
        affordable(1, output.len())?;
        end = found.end();
    }
    Ok(output + &input[end..])
}

fn list<'a>(parts: impl Iterator<Item = &'a str>, meter: &Meter) -> Outcome<Value> {
    let items = parts
        .enumerate()
        .map(|(index, part)| meter.check_time().and(affordable(index, ITEM)).map(|()| string(part)));
    items.collect::<Outcome<_>>().map(Value::List)
}
