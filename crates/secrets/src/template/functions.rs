//! The functions of Go and Sprig that templates may call. None does I/O, or gives a new result each time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use gotmpl::Value;
use ring::digest::{self, Algorithm};
use serde_json::Value as Json;

use super::meter::{ITEM, Meter, Outcome, affordable, escaped_weight, weight};
use super::{bytes, formats, nil, regexps, text};
use crate::values::hex;

/// The engine's own, which are called through the meter.
const GO: &str = "eq ne lt le gt ge print println printf slice html js urlquery";
const SPRIG: &str = "\
    upper lower title trim nospace trimAll trimPrefix trimSuffix contains hasPrefix hasSuffix replace repeat indent \
    nindent substr trunc split splitList b64enc b64dec sha1sum sha256sum sha512sum regexMatch regexFind \
    regexReplaceAll regexSplit filterPEM fromJson mustFromJson fromYaml toJson mustToJson toRawJson toPrettyJson \
    toYaml toString quote squote cat default empty coalesce ternary fail list dict get hasKey keys first last append \
    has join sortAlpha int int64 atoi add sub mul div mod max min values dig pick omit rest compact concat \
    regexFindAll regexReplaceAllLiteral kindIs";
/// Those whose result can be several times their input.
const ESCAPING: [&str; 7] = ["html", "js", "urlquery", "quote", "upper", "lower", "title"];
const MAX_GO_ARGUMENTS: usize = 1000;
pub(super) const ARGUMENTS: &str = "wrong number or kind of arguments";

pub(super) fn exists(name: &str) -> bool {
    GO.split(' ').chain(SPRIG.split(' ')).any(|known| known == name)
}

pub(super) fn call(name: &str, arguments: &[Value], meter: &Meter) -> Outcome<Value> {
    if ESCAPING.contains(&name) {
        escaped_weight(arguments)?;
    }
    if nil::PRINTERS.contains(&name) && arguments.contains(&Value::Nil) {
        return Err(nil::MESSAGE);
    } else if name.starts_with("regex") {
        return regexps::call(name, arguments, meter);
    } else if GO.split(' ').any(|known| known == name) {
        return of_go(name, arguments);
    }
    let words = || arguments.iter().filter(|value| !matches!(value, Value::Nil)).map(Value::to_string);
    Ok(match (name, arguments) {
        ("toString", [value]) => string(value.to_string()),
        ("quote", _) => {
            string(words().map(|word| Json::from(word).to_string()).collect::<Vec<_>>().join(" "))
        }
        ("squote", _) => string(words().map(|word| format!("'{word}'")).collect::<Vec<_>>().join(" ")),
        ("cat", _) => string(words().collect::<Vec<_>>().join(" ")),
        ("default", [fallback, given @ ..]) => {
            given.iter().find(|it| it.is_truthy()).unwrap_or(fallback).clone()
        }
        ("empty", [value]) => Value::Bool(!value.is_truthy()),
        ("kindIs", [Value::String(kind), value]) => Value::Bool(kinds(value).contains(&&**kind)),
        ("coalesce", _) => arguments.iter().find(|it| it.is_truthy()).cloned().unwrap_or(Value::Nil),
        ("ternary", [yes, no, Value::Bool(holds)]) => if *holds { yes } else { no }.clone(),
        ("fail", _) => return Err("its message is withheld, since it could hold a value"),
        ("toJson" | "mustToJson" | "toRawJson" | "toPrettyJson" | "toYaml", [value]) => {
            formats::write(name, value)?
        }
        ("list", _) => Value::List(arguments.into()),
        ("dict", _) => map(arguments
            .chunks(2)
            .map(|pair| (pair[0].to_string(), pair.get(1).cloned().unwrap_or_else(|| string(""))))),
        ("get", [Value::Map(fields), Value::String(key)]) => {
            fields.get(key).cloned().unwrap_or_else(|| string(""))
        }
        ("hasKey", [Value::Map(fields), Value::String(key)]) => Value::Bool(fields.contains_key(key)),
        ("keys", [Value::Map(fields)]) => strings(fields.keys()),
        ("values", [Value::Map(fields)]) => Value::List(fields.values().cloned().collect()),
        ("rest", [Value::List(items)]) => Value::List(items.iter().skip(1).cloned().collect()),
        ("compact", [Value::List(items)]) => {
            Value::List(items.iter().filter(|it| it.is_truthy()).cloned().collect())
        }
        ("dig" | "pick" | "omit" | "concat", _) => combined(name, arguments).ok_or(ARGUMENTS)?,
        ("first", [Value::List(items)]) => items.first().cloned().unwrap_or(Value::Nil),
        ("last", [Value::List(items)]) => items.last().cloned().unwrap_or(Value::Nil),
        ("append", [Value::List(items), item]) => Value::List(items.iter().chain([item]).cloned().collect()),
        ("has", [item, Value::List(items)]) => Value::Bool(items.contains(item)),
        ("join", [Value::String(glue), Value::List(items)]) => {
            affordable(items.len(), glue.len())?;
            string(items.iter().map(Value::to_string).collect::<Vec<_>>().join(glue))
        }
        ("sortAlpha", [Value::List(items)]) => {
            let mut items: Vec<String> = items.iter().map(Value::to_string).collect();
            items.sort();
            strings(items)
        }
        ("int" | "int64" | "atoi", [value]) => Value::Int(number(value)),
        ("add", _) => Value::Int(arguments.iter().map(number).fold(0, i64::wrapping_add)),
        ("mul", _) => Value::Int(arguments.iter().map(number).fold(1, i64::wrapping_mul)),
        ("max", _) => Value::Int(arguments.iter().map(number).max().ok_or(ARGUMENTS)?),
        ("min", _) => Value::Int(arguments.iter().map(number).min().ok_or(ARGUMENTS)?),
        ("mod", [left, right]) => {
            Value::Int(number(left).checked_rem(number(right)).ok_or("division by zero")?)
        }
        ("sub", [left, right]) => Value::Int(number(left).wrapping_sub(number(right))),
        ("div", [left, right]) => {
            Value::Int(number(left).checked_div(number(right)).ok_or("division by zero")?)
        }
        (_, [numbers @ .., Value::String(text)]) if matches!(numbers, [Value::Int(_), ..]) => {
            counted(name, &numbers.iter().map(number).collect::<Vec<_>>(), text)?
        }
        _ => {
            textual(name, &arguments.iter().map(Value::as_str).collect::<Option<Vec<_>>>().ok_or(ARGUMENTS)?)?
        }
    })
}

/// The functions that take any number of keys or lists.
fn combined(name: &str, arguments: &[Value]) -> Option<Value> {
    match (name, arguments) {
        ("dig", [path @ .., fallback, root]) => {
            let found = path.iter().try_fold(root, |value, key| match value {
                Value::Map(fields) => fields.get(key.as_str()?),
                _ => None,
            });
            Some(found.unwrap_or(fallback).clone())
        }
        ("pick" | "omit", [Value::Map(fields), keys @ ..]) => {
            let keys: BTreeSet<&str> = keys.iter().filter_map(Value::as_str).collect();
            let kept = fields.iter().filter(|(key, _)| keys.contains(&***key) == (name == "pick"));
            Some(map(kept.map(|(key, value)| (key.to_string(), value.clone()))))
        }
        ("concat", _) => {
            let lists =
                arguments.iter().map(|list| if let Value::List(items) = list { Some(items) } else { None });
            let lists: Vec<_> = lists.collect::<Option<_>>()?;
            Some(Value::List(lists.into_iter().flat_map(|items| items.iter().cloned()).collect()))
        }
        _ => None,
    }
}

/// The functions that take only strings.
fn textual(name: &str, arguments: &[&str]) -> Outcome<Value> {
    let sum = |algorithm: &'static Algorithm, input: &str| {
        string(hex(digest::digest(algorithm, &bytes(input)).as_ref()))
    };
    Ok(match (name, arguments) {
        ("upper", [input]) => string(input.to_uppercase()),
        ("lower", [input]) => string(input.to_lowercase()),
        ("title", [input]) => {
            let words = input.split_inclusive(|letter: char| !letter.is_alphanumeric() && letter != '_');
            let capitalised = words.flat_map(|word| {
                word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1))
            });
            string(capitalised.collect::<String>())
        }
        ("trim", [input]) => string(input.trim()),
        ("nospace", [input]) => string(input.split_whitespace().collect::<String>()),
        ("trimAll", [set, input]) => {
            affordable(set.len() / 16, input.len())?;
            string(input.trim_matches(|letter| set.contains(letter)))
        }
        ("trimPrefix", [prefix, input]) => string(input.strip_prefix(*prefix).unwrap_or(input)),
        ("trimSuffix", [suffix, input]) => string(input.strip_suffix(*suffix).unwrap_or(input)),
        ("contains", [part, input]) => Value::Bool(input.contains(*part)),
        ("hasPrefix", [prefix, input]) => Value::Bool(input.starts_with(*prefix)),
        ("hasSuffix", [suffix, input]) => Value::Bool(input.ends_with(*suffix)),
        ("replace", [old, new, input]) => {
            affordable(input.matches(*old).count(), new.len())?;
            string(input.replace(*old, new))
        }
        ("split" | "splitList", [separator, input]) => {
            affordable(input.matches(*separator).count(), if name == "split" { 3 * ITEM } else { ITEM })?;
            let parts = input.split(*separator).filter(|part| !(part.is_empty() && separator.is_empty()));
            if name == "split" {
                map(parts.enumerate().map(|(index, part)| (format!("_{index}"), string(part))))
            } else {
                strings(parts)
            }
        }
        ("b64enc", [input]) => string(BASE64_STANDARD.encode(bytes(input))),
        ("b64dec", [input]) => {
            text(&BASE64_STANDARD.decode(input.replace(['\r', '\n'], "")).map_err(|_| "not base64")?)?
        }
        ("sha1sum", [input]) => sum(&digest::SHA1_FOR_LEGACY_USE_ONLY, input),
        ("sha256sum", [input]) => sum(&digest::SHA256, input),
        ("sha512sum", [input]) => sum(&digest::SHA512, input),
        ("filterPEM", [kind, input]) => {
            affordable(kind.len(), ITEM)?;
            let kind = kind.to_uppercase();
            let (begin, end) = (format!("-----BEGIN {kind}-----"), format!("-----END {kind}-----"));
            let bodies = input.split(&begin).skip(1).filter_map(|block| block.split_once(&end));
            string(bodies.map(|(body, _)| [&begin, body, &end, "\n"].concat()).collect::<String>())
        }
        ("fromJson" | "mustFromJson" | "fromYaml", [input]) => formats::read(name, input)?,
        _ => return Err(ARGUMENTS),
    })
}

/// The functions that take numbers, and then a string.
fn counted(name: &str, numbers: &[i64], input: &str) -> Outcome<Value> {
    let size = |number: i64| usize::try_from(number).map_err(|_| "a negative count");
    let input_bytes = bytes(input);
    let within = |number: i64| size(number).map(|number| number.min(input_bytes.len()));
    Ok(match (name, numbers) {
        ("repeat", &[count]) => {
            affordable(size(count)?, input.len()).and(size(count)).map(|count| string(input.repeat(count)))?
        }
        ("indent" | "nindent", &[width]) => {
            affordable(input.split('\n').count(), size(width)?)?;
            let start = format!("\n{}", " ".repeat(size(width)?));
            string(&format!("\n{input}").replace('\n', &start)[usize::from(name == "indent")..])
        }
        ("trunc", &[count @ ..0]) => {
            text(&input_bytes[input_bytes.len() - within(count.saturating_neg())?..])?
        }
        ("trunc", &[count]) => text(&input_bytes[..within(count)?])?,
        ("substr", &[start, end]) => {
            let range = within(start).unwrap_or(0)..within(end).unwrap_or(input_bytes.len());
            text(input_bytes.get(range).ok_or("the start is after the end")?)?
        }
        _ => return Err(ARGUMENTS),
    })
}

/// The engine does not export its functions, so each is run as a template of its own.
fn of_go(name: &str, arguments: &[Value]) -> Outcome<Value> {
    if arguments.len() > MAX_GO_ARGUMENTS {
        return Err("it takes at most 1000 arguments: use join");
    } else if let ("printf", [Value::String(format), rest @ ..]) = (name, arguments) {
        afford_printf(format, rest)?;
    }
    let operands: Vec<String> = (0..arguments.len()).map(|index| format!("(index . {index})")).collect();
    let result = Arc::new(parking_lot::Mutex::new(Value::Nil));
    let slot = result.clone();
    let template = gotmpl::Template::new("call").func("keep", move |values| {
        values.iter().for_each(|value| *slot.lock() = value.clone());
        Ok(Value::Nil)
    });
    let template = template.parse(&format!("{{{{ keep ({name} {}) }}}}", operands.join(" ")));
    template
        .and_then(|template| template.execute_to_string(&Value::List(arguments.into())))
        .map_err(|_| ARGUMENTS)?;
    let result = result.lock().clone();
    Ok(result)
}

/// Each verb can repeat any argument, escape it and pad it.
fn afford_printf(format: &str, arguments: &[Value]) -> Outcome<()> {
    let verbs = || {
        format.split('%').skip(1).map(|verb| {
            let (flags, rest) =
                verb.split_at(verb.find(|it: char| it.is_ascii_alphabetic()).unwrap_or(verb.len()));
            (flags, rest.chars().next())
        })
    };
    let written = if verbs().any(|(_, verb)| matches!(verb, Some('x' | 'X'))) {
        5 * weight(arguments)?
    } else if verbs().any(|(flags, verb)| verb == Some('q') || flags.contains('#')) {
        escaped_weight(arguments)?
    } else {
        weight(arguments)?
    };
    affordable(if format.contains('[') { verbs().count() } else { 1 }, written)?;
    let is_wide = |flags: &str| flags.contains('*') || flags.bytes().filter(u8::is_ascii_digit).count() > 2;
    affordable(verbs().filter(|(flags, _)| is_wide(flags)).count(), 1 << 16)?;
    affordable(verbs().count(), 100)
}

/// Go's names for the kind of `value`. A whole number has several, since Go reads those of JSON as `float64`.
fn kinds(value: &Value) -> &'static [&'static str] {
    match value {
        Value::Bool(_) => &["bool"],
        Value::Int(_) | Value::Uint(_) => &["int", "int64", "float64"],
        Value::Float(_) => &["float64"],
        Value::String(_) => &["string"],
        Value::List(_) => &["slice"],
        Value::Map(_) => &["map"],
        _ => &["invalid"],
    }
}

pub(super) fn string(text: impl AsRef<str>) -> Value {
    Value::String(text.as_ref().into())
}

fn strings(items: impl IntoIterator<Item = impl AsRef<str>>) -> Value {
    Value::List(items.into_iter().map(string).collect())
}

pub(super) fn map(fields: impl Iterator<Item = (String, Value)>) -> Value {
    Value::Map(Arc::new(fields.map(|(key, value)| (key.into(), value)).collect::<BTreeMap<_, _>>()))
}

fn number(value: &Value) -> i64 {
    value.as_int().or_else(|| value.as_str()?.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_docs_list_every_function() {
        let docs = include_str!("../../../../docs/secrets.md");
        for name in SPRIG.split(' ') {
            assert!(docs.contains(&format!("`{name}`")), "{name}");
        }
    }
}
