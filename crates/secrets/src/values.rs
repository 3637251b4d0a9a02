//! What is done to a fetched value: picking from it, splitting it, decoding it and naming it.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
use serde::Deserializer;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;
use stallage_api::secrets::{Conversion, Decoding, NullBytes, Regexp, Regexps};

use crate::failure::Failure;

pub(crate) type Values = BTreeMap<String, Vec<u8>>;

/// What a field takes beside its key and its value.
pub(crate) const FIELD_BYTES: usize = 128;
const MAX_FIELDS: usize = 10_000;
/// Each step of a path reads what is below it.
const MAX_STEPS: usize = 32;

/// The memory that `values` take.
pub(crate) fn size(values: &Values) -> usize {
    values.iter().map(|(key, value)| FIELD_BYTES + key.len() + value.len()).sum()
}

/// What a store holds under one key. Not `Debug`, since it is a secret.
pub(crate) enum Payload {
    Bytes(Vec<u8>),
    /// Fields that may be binary, and so cannot go through JSON.
    Fields(Values),
}

impl Payload {
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Fields(fields) => size(fields),
        }
    }

    /// The value at the path `property`, or all of it. `None` if there is none.
    pub(crate) fn pick(&self, property: &str) -> Option<Vec<u8>> {
        match self {
            Self::Bytes(bytes) if property.is_empty() => Some(bytes.clone()),
            Self::Bytes(bytes) => descend(bytes, property),
            Self::Fields(fields) if property.is_empty() => {
                let text = |bytes: &Vec<u8>| {
                    String::from_utf8(bytes.clone()).unwrap_or_else(|_| BASE64_STANDARD.encode(bytes))
                };
                Some(
                    fields
                        .iter()
                        .map(|(key, value)| (key.clone(), text(value)))
                        .collect::<Value>()
                        .to_string()
                        .into(),
                )
            }
            Self::Fields(fields) => fields.get(property).cloned().or_else(|| {
                let (first, rest) = split_path(property);
                descend(fields.get(&first)?, rest?)
            }),
        }
    }

    /// The fields of the object at `property`.
    pub(crate) fn extract(&self, property: &str) -> Result<Values, Failure> {
        if let (Self::Fields(fields), "") = (self, property) {
            return Ok(fields.clone());
        }
        let json = self.pick(property).ok_or_else(|| no_property(property))?;
        let object =
            serde_json::from_slice::<&RawValue>(&json).ok().filter(|json| json.get().starts_with('{'));
        let mut fields = Values::new();
        let keep = |key: Option<String>, value: &RawValue| {
            if fields.len() <= MAX_FIELDS {
                fields.extend(key.map(|key| (key, unquote(value))));
            }
        };
        object.and_then(|object| each_child(object, keep)).ok_or_else(|| {
            Failure::invalid("the value is not a JSON object: fetch it with data, not with extract")
        })?;
        if fields.len() > MAX_FIELDS {
            return Err(Failure::invalid(format!(
                "the value has more than {MAX_FIELDS} fields: extract a property of it, or fetch it with data"
            )));
        }
        Ok(fields)
    }
}

pub(crate) fn no_property(property: &str) -> Failure {
    let hint = if property.contains(['*', '?', '|', '@', '(']) {
        " (Stallage does not implement gjson's wildcards, queries and modifiers)"
    } else if property.matches('.').count() >= MAX_STEPS {
        " (a path has at most 32 steps: fetch a part of it, and go on in a template with fromJson)"
    } else {
        ""
    };
    let shown: String = property.chars().take(200).collect();
    Failure::invalid(format!("the value has no property {shown:?}{hint}"))
}

/// The first segment of a path, in which `\` escapes, and the rest.
fn split_path(path: &str) -> (String, Option<&str>) {
    let (mut first, mut letters) = (String::new(), path.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '.' => return (first, Some(letters.as_str())),
            '\\' => first.extend(letters.next()),
            _ => first.push(letter),
        }
    }
    (first, None)
}

/// A key that has dots in it wins over a path.
fn descend(json: &[u8], path: &str) -> Option<Vec<u8>> {
    let (mut node, mut path): (&RawValue, _) = (serde_json::from_slice(json).ok()?, path);
    for _ in 0..MAX_STEPS {
        let (first, rest) = split_path(path);
        let (index, mut count, mut whole, mut next) = (first.parse().ok(), 0_usize, None, None);
        each_child(node, |key, child| {
            match key {
                Some(key) if key == path => whole = Some(child),
                Some(key) if key == first => next = Some(child),
                None if index == Some(count) => next = Some(child),
                _ => {}
            }
            count += 1;
        })?;
        if let Some(value) = whole {
            return Some(unquote(value));
        } else if path == "#" && node.get().starts_with('[') {
            return Some(count.to_string().into());
        }
        node = next?;
        let Some(rest) = rest else { return Some(unquote(node)) };
        path = rest;
    }
    None
}

/// Visits each field of an object with its key, or each item of a list, and holds none. `None` if `json` is neither.
fn each_child<'a>(json: &'a RawValue, visit: impl FnMut(Option<String>, &'a RawValue)) -> Option<()> {
    struct Children<F>(F);

    impl<'de, F: FnMut(Option<String>, &'de RawValue)> Visitor<'de> for Children<F> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object or a list")
        }

        fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
            while let Some((key, value)) = fields.next_entry()? {
                self.0(Some(key), value);
            }
            Ok(())
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
            while let Some(item) = items.next_element()? {
                self.0(None, item);
            }
            Ok(())
        }
    }

    serde_json::Deserializer::from_str(json.get()).deserialize_any(Children(visit)).ok()
}

/// A string's text, and any other value's JSON.
fn unquote(value: &RawValue) -> Vec<u8> {
    let text: Result<Option<String>, _> = serde_json::from_str(value.get());
    text.map_or_else(|_| value.get().to_owned(), Option::unwrap_or_default).into()
}

pub(crate) fn decode(value: Vec<u8>, decoding: Decoding, null_bytes: NullBytes) -> Result<Vec<u8>, Failure> {
    // Go's decoder skips line breaks.
    let unbroken = || value.iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect::<Vec<_>>();
    let (standard, url) =
        (|| BASE64_STANDARD.decode(unbroken()).ok(), || BASE64_URL_SAFE.decode(unbroken()).ok());
    let decoded = match decoding {
        Decoding::None => Some(value),
        Decoding::Base64 => standard(),
        Decoding::Base64URL => url(),
        Decoding::Auto => standard().or_else(url).or(Some(value)),
    };
    let decoded = decoded
        .ok_or_else(|| Failure::invalid(format!("the value is not {decoding:?}: check decodingStrategy")))?;
    if null_bytes == NullBytes::Fail && decoded.contains(&0) {
        return Err(Failure::invalid("the value has a zero byte, which nullBytePolicy refuses"));
    }
    Ok(decoded)
}

/// `key` without the characters that a Secret's key cannot have.
pub(crate) fn convert(key: &str, conversion: Conversion) -> String {
    let replace = |letter: char| match conversion {
        _ if letter.is_ascii_alphanumeric() || "-._".contains(letter) => letter.to_string(),
        Conversion::Default => "_".into(),
        Conversion::Unicode => format!("_U{:04x}_", u32::from(letter)),
    };
    key.chars().map(replace).collect()
}

/// Compiles a pattern that shares its limits with no other.
pub(crate) fn regexp(pattern: &str) -> Result<Regexp, Failure> {
    compile(&mut Regexps::default(), pattern)
}

pub(crate) fn compile(regexps: &mut Regexps, pattern: &str) -> Result<Regexp, Failure> {
    // A status is cut short, and must keep the cause.
    let start = &pattern[..pattern.floor_char_boundary(100)];
    regexps
        .compile(pattern)
        .map_err(|cause| Failure::invalid(format!("regular expression {start:?}: {cause}")))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut hex, byte| {
        write!(hex, "{byte:02x}").ok();
        hex
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const JSON: &str =
        r#"{"a.b":"literal","a":{"b":"nested","c":[1,{"d":true}]},"big":12345678901234567890123}"#;

    #[test]
    fn a_property_is_a_key_or_else_a_path() {
        for (property, expected) in [
            ("a.b", Some("literal")),
            (r"a\.b", Some("literal")),
            ("a.c.1", Some(r#"{"d":true}"#)),
            ("a.c.1.d", Some("true")),
            ("a.c.#", Some("2")),
            ("big", Some("12345678901234567890123")),
            ("a.c.2", None),
            ("big.x", None),
        ] {
            assert_eq!(Payload::Bytes(JSON.into()).pick(property), expected.map(Vec::from), "{property}");
        }
    }

    #[test]
    fn extract_unquotes_strings_and_never_quotes_a_value_in_an_error() {
        let fields = Payload::Bytes(JSON.into()).extract("a").unwrap();
        assert_eq!(fields, [("b".into(), "nested".into()), ("c".into(), r#"[1,{"d":true}]"#.into())].into());
        let error = Payload::Bytes(r#""hunter2""#.into()).extract("").unwrap_err().to_string();
        assert!(error.contains("not a JSON object") && !error.contains("hunter2"), "{error}");
    }

    #[test]
    fn a_deep_or_wide_value_names_the_limit() {
        let deep = Payload::Bytes(format!("{}1{}", "[".repeat(50_000), "]".repeat(50_000)).into());
        assert!(deep.pick(&["0"; 32].join(".")).is_some());
        assert!(deep.extract(&["0"; 33].join(".")).unwrap_err().to_string().contains("at most 32 steps"));
        let wide: Value = (0..=MAX_FIELDS).map(|key| (key.to_string(), 0)).collect();
        let wide = Payload::Bytes(wide.to_string().into());
        assert_eq!(wide.pick("77"), Some("0".into()));
        assert!(wide.extract("").unwrap_err().to_string().contains("more than 10000 fields"));
    }

    #[test]
    fn decoding_and_conversion() {
        for (value, decoding, expected) in [
            ("aG\nk=", Decoding::Base64, Some(&b"hi"[..])),
            ("-_8=", Decoding::Base64, None),
            ("-_8=", Decoding::Auto, Some(&[0xfb, 0xff][..])),
            ("not base64", Decoding::Auto, Some(&b"not base64"[..])),
            ("AA==", Decoding::Base64URL, None),
        ] {
            assert_eq!(decode(value.into(), decoding, NullBytes::Fail).ok().as_deref(), expected, "{value}");
        }
        assert_eq!(
            [Conversion::Default, Conversion::Unicode].map(|how| convert("a/b", how)),
            ["a_b", "a_U002f_b"]
        );
    }
}
