//! YAML as Kubernetes reads it.

use serde_json::Value;

/// One document. A key that stands twice is an error.
pub(crate) fn parse(text: &str) -> Result<Value, String> {
    let text = text.trim_start_matches('\u{feff}');
    let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| error.to_string())
}

/// Splits `stream` where its first document ends, even an empty one.
pub(crate) fn first_document(stream: &str) -> (&str, &str) {
    let (mut begun, mut offset) = (false, 0);
    for line in stream.split_inclusive('\n') {
        if begun && is_marker(line) {
            break;
        }
        begun |= is_marker(line) || has_content(line) && !line.starts_with('%');
        offset += line.len();
    }
    stream.split_at(offset)
}

/// Whether there is more than comments and document markers.
pub(crate) fn has_content(text: &str) -> bool {
    let lines = text.lines().map(|line| if is_marker(line) { &line[3..] } else { line });
    lines.map(str::trim).any(|line| !line.is_empty() && !line.starts_with('#'))
}

fn is_marker(line: &str) -> bool {
    let rest = line.strip_prefix("---").or_else(|| line.strip_prefix("..."));
    rest.is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace))
}
