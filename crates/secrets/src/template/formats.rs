//! The functions that read and write JSON and YAML.

use std::io;

use gotmpl::Value;
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};
use serde_json::Value as Json;
use stallage_api::{json, yaml};

use super::functions::{ARGUMENTS, map, string};
use super::meter::{MAX_VALUE, Outcome, TOO_DEEP, TOO_LARGE};

const MAX_PARSED_MIB: usize = 6;
const TOO_MANY: &str = "the text has too many maps, lists and values: parsed, they would take more than 6 MiB; work on a smaller part";

pub(super) fn read(name: &str, text: &str) -> Outcome<Value> {
    if name == "fromYaml" {
        return read_yaml(text)?.map(from_json).ok_or("not YAML");
    }
    let size = json::measure(text);
    // What is no JSON at all reads as nil, however it measures.
    let is_json = || serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    if size.bytes > MAX_PARSED_MIB << 20 || size.depth > yaml::MAX_DEPTH {
        if is_json() {
            return Err(if size.depth > yaml::MAX_DEPTH { TOO_DEEP } else { TOO_MANY });
        }
    } else if let Ok(json) = serde_json::from_str(text) {
        return Ok(from_json(json));
    }
    if name == "mustFromJson" { Err("not JSON") } else { Ok(Value::Nil) }
}

/// `None` if `text` is not YAML of this shape. The parser's words are withheld, since they can quote it.
pub(crate) fn read_yaml<T: DeserializeOwned>(text: &str) -> Outcome<Option<T>> {
    match yaml::parse(text, serde_saphyr::Options::default(), MAX_PARSED_MIB) {
        Ok(value) => Ok(Some(value)),
        Err(yaml::Error::Invalid { .. }) => Ok(None),
        Err(yaml::Error::TooDeep { .. }) => Err(TOO_DEEP),
        Err(yaml::Error::TooLarge { .. }) => Err(TOO_MANY),
    }
}

fn from_json(json: Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(holds) => Value::Bool(holds),
        Json::Number(number) => {
            number.as_i64().map_or_else(|| Value::Float(number.as_f64().unwrap_or(0.0)), Value::Int)
        }
        Json::String(text) => string(text),
        Json::Array(items) => Value::List(items.into_iter().map(from_json).collect()),
        Json::Object(fields) => map(fields.into_iter().map(|(key, value)| (key, from_json(value)))),
    }
}

pub(super) fn write(name: &str, value: &Value) -> Outcome<Value> {
    let (mut output, value) = (Limited(Vec::new()), Plain(value));
    let is_written = match name {
        "toYaml" => serde_saphyr::to_io_writer(&mut output, &value).is_ok(),
        "toPrettyJson" => serde_json::to_writer_pretty(&mut output, &value).is_ok(),
        _ => serde_json::to_writer(&mut output, &value).is_ok(),
    };
    if !is_written {
        return Err(TOO_LARGE);
    }
    Ok(string(std::str::from_utf8(&output.0).map_err(|_| ARGUMENTS)?.trim_end()))
}

/// Indentation and escapes can make a text many times the weight of its value.
struct Limited(Vec<u8>);

impl io::Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_VALUE {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes a value without copying it, since a copy would repeat what the value shares.
struct Plain<'a>(&'a Value);

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Bool(holds) => serializer.serialize_bool(*holds),
            Value::Int(number) => serializer.serialize_i64(*number),
            Value::Uint(number) => serializer.serialize_u64(*number),
            Value::Float(number) => serializer.serialize_f64(*number),
            Value::String(text) => serializer.serialize_str(text),
            Value::List(items) => serializer.collect_seq(items.iter().map(Plain)),
            Value::Map(fields) => {
                serializer.collect_map(fields.iter().map(|(key, value)| (&**key, Plain(value))))
            }
            _ => serializer.serialize_unit(),
        }
    }
}
