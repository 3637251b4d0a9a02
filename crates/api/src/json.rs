//! Parsing JSON that someone else wrote, within a limit on memory.
//!
//! A limit on bytes is not enough: `{"a":0}` is 7 bytes of text, and about 700 once it is parsed.

use serde::de::DeserializeOwned;

/// The most memory that one object may take once it is parsed. A RoleBinding of 10,000 users takes 11 MiB.
pub const MAX_PARSED_MIB: usize = 16;

/// The first node of a map, which has room for eleven entries.
const MAP_BYTES: usize = 640;
const LIST_BYTES: usize = 144;
/// An entry or an item after the first, with the room that its map or list keeps spare.
const ENTRY_BYTES: usize = 96;
/// What the allocator adds to a string.
const STRING_BYTES: usize = 24;

/// Why a text was not parsed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Parsing it would take more than [`MAX_PARSED_MIB`].
    #[error(
        "it has too many maps, lists and values: parsed, they would take {mib} MiB, and the limit on one object is \
         {MAX_PARSED_MIB} MiB; split it into smaller objects"
    )]
    TooLarge {
        /// What it would take.
        mib: usize,
    },
    /// It is not JSON of the wanted shape.
    #[error(transparent)]
    Invalid(#[from] serde_json::Error),
}

/// Parses `text`, unless that would take more than [`MAX_PARSED_MIB`].
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    check_size(text)?;
    Ok(serde_json::from_str(text)?)
}

/// Refuses a `text` that would take more than [`MAX_PARSED_MIB`] once parsed.
pub fn check_size(text: &str) -> Result<(), Error> {
    // No byte costs more than a map does, so most objects need no scan.
    if text.len() <= (MAX_PARSED_MIB << 20) / MAP_BYTES {
        return Ok(());
    }
    let mib = parsed_size(text).div_ceil(1 << 20);
    if mib > MAX_PARSED_MIB { Err(Error::TooLarge { mib }) } else { Ok(()) }
}

/// At least the bytes that `text` takes as a [`serde_json::Value`]. It allocates nothing, and does not recurse.
pub fn parsed_size(text: &str) -> usize {
    let (mut size, mut bytes) = (text.len(), text.bytes().peekable());
    while let Some(byte) = bytes.next() {
        size += match byte {
            b'{' if bytes.peek() != Some(&b'}') => MAP_BYTES,
            b'[' if bytes.peek() != Some(&b']') => LIST_BYTES,
            b',' => ENTRY_BYTES,
            b'"' => {
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(b'\\') {
                    bytes.next();
                }
                STRING_BYTES
            }
            _ => 0,
        };
    }
    size
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_size_is_never_less_than_what_parsing_takes() {
        let many = |item: Value| Value::from(vec![item; 1025]);
        let wide: Value = (0..1000).map(|key| (key.to_string(), json!(0))).collect();
        for value in [many(json!({ "a": 0 })), many(json!([0])), many(json!(0)), many(json!("\\\"{[,")), wide]
        {
            let (text, mut parsed) = (value.to_string(), Value::Null);
            let taken = allocation_counter::measure(|| parsed = serde_json::from_str(&text).unwrap());
            let (size, taken) = (parsed_size(&text), usize::try_from(taken.bytes_current).unwrap());
            assert!((taken..3 * taken).contains(&size), "{size} for {taken}: {}", &text[..20]);
        }
    }

    #[test]
    fn small_maps_are_refused_where_large_real_objects_pass() {
        let user = |n| json!({ "apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": format!("user-{n}") });
        for real in [(0..10_000).map(user).collect(), json!({ "data": { "a": "{".repeat(3 << 20) } })] {
            assert_eq!(parse::<Value>(&real.to_string()).unwrap(), real);
        }
        let error = parse::<Value>(&json!(vec![json!({ "a": 0 }); 40_000]).to_string()).unwrap_err();
        assert!(
            error.to_string().contains("would take 30 MiB, and the limit on one object is 16"),
            "{error}"
        );
    }
}
