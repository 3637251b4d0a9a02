//! Events as text for people and spreadsheets. Whoever made a request chose most of that text, so it stays inert.

use std::io::{self, Write};

use serde_json::Value;

const TABLE_HEADER: [&str; 6] = ["TIME", "NAMESPACE", "USER", "VERB", "OBJECT", "CODE"];
/// One long value must not push every other row's columns off the screen.
const MAX_COLUMN: usize = 60;

const CSV_COLUMNS: [(&str, &str); 17] = [
    ("time", "/requestReceivedTimestamp"),
    ("account", "/account"),
    ("namespace", "/metadata/namespace"),
    ("user", "/user/username"),
    ("impersonatedUser", "/impersonatedUser/username"),
    ("verb", "/verb"),
    ("apiGroup", "/objectRef/apiGroup"),
    ("resource", "/objectRef/resource"),
    ("subresource", "/objectRef/subresource"),
    ("name", "/objectRef/name"),
    ("code", "/responseStatus/code"),
    ("denied", "/denied"),
    ("message", "/responseStatus/message"),
    ("sourceIPs", "/sourceIPs"),
    ("userAgent", "/userAgent"),
    ("requestURI", "/requestURI"),
    ("auditID", "/auditID"),
];

/// Writes rows as they come. Columns only ever widen.
#[derive(Default)]
pub struct Table {
    widths: Option<[usize; 6]>,
}

impl Table {
    pub fn write(&mut self, output: &mut dyn Write, events: &[Value]) -> io::Result<()> {
        let header = (self.widths.is_none() && !events.is_empty()).then(|| TABLE_HEADER.map(String::from));
        let rows: Vec<[String; 6]> = header.into_iter().chain(events.iter().map(row)).collect();
        for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
            let width = &mut self.widths.get_or_insert_default()[column];
            *width = cell.chars().count().min(MAX_COLUMN).max(*width);
        }
        for row in &rows {
            let cells =
                row.iter().zip(self.widths.unwrap_or_default()).map(|(cell, width)| format!("{cell:width$}"));
            writeln!(output, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}

fn row(event: &Value) -> [String; 6] {
    let denied = if event["denied"] == true { " denied" } else { "" };
    [
        plain(&event["metadata"]["creationTimestamp"]),
        plain(&event["metadata"]["namespace"]),
        user(event),
        plain(&event["verb"]),
        object(event),
        plain(&event["responseStatus"]["code"]) + denied,
    ]
}

pub fn write_csv(output: &mut dyn Write, events: &[Value], with_header: bool) -> io::Result<()> {
    // Into memory first, since the writer would hide the kind of an I/O error.
    let mut writer = csv::Writer::from_writer(Vec::new());
    if with_header {
        writer.write_record(CSV_COLUMNS.map(|(name, _)| name))?;
    }
    for event in events {
        writer.write_record(CSV_COLUMNS.map(|(name, pointer)| match event.pointer(pointer) {
            Some(value) => not_a_formula(&plain(value)),
            None if name == "denied" => "false".into(),
            None => String::new(),
        }))?;
    }
    output.write_all(&writer.into_inner().map_err(csv::IntoInnerError::into_error)?)
}

/// Some spreadsheets split at semicolons, so a cell can begin after one too.
fn not_a_formula(text: &str) -> String {
    let quote = |part: &str| {
        let is_formula =
            part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        if is_formula { format!("'{part}") } else { part.to_owned() }
    };
    text.split(';').map(quote).collect::<Vec<_>>().join(";")
}

/// JSON with what could steer a terminal escaped. Only strings can hold any of that, so it means the same.
pub fn inert_json(json: &str) -> String {
    escape(json, |c| c != '\n' && is_active(c), |c| format!("\\u{:04x}", u32::from(c)))
}

/// The value as one line that cannot steer a terminal.
pub fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => escape(text, is_active, |c| c.escape_default().to_string()),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(" "),
        other => inert_json(&other.to_string()),
    }
}

/// Control characters, and those that reorder or hide the text around them.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

fn escape(text: &str, is_escaped: impl Fn(char) -> bool, escaped: impl Fn(char) -> String) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut result, c| {
        if is_escaped(c) {
            result.push_str(&escaped(c));
        } else {
            result.push(c);
        }
        result
    })
}

pub(crate) fn user(event: &Value) -> String {
    let (real, acted) = (plain(&event["user"]["username"]), plain(&event["impersonatedUser"]["username"]));
    if acted.is_empty() { real } else { format!("{acted} (by {real})") }
}

/// As `pods/web/exec`, or the path of a request that is about no resource.
pub(crate) fn object(event: &Value) -> String {
    let parts = ["resource", "name", "subresource"].map(|part| plain(&event["objectRef"][part]));
    if parts[0].is_empty() {
        return plain(&event["requestURI"]).split('?').next().unwrap_or_default().to_owned();
    }
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_user_s_text_cannot_steer_a_terminal_or_forge_a_row() {
        let event = json!({ "user": { "username": "a\u{1b}[2J\nb\u{9b}\u{202e}é" } });
        let (mut table, mut csv) = (Vec::new(), Vec::new());
        Table::default().write(&mut table, std::slice::from_ref(&event)).unwrap();
        write_csv(&mut csv, std::slice::from_ref(&event), true).unwrap();
        for text in [table, csv].map(|bytes| String::from_utf8(bytes).unwrap()) {
            assert!(text.contains(r"a\u{1b}[2J\nb\u{9b}\u{202e}é") && text.lines().count() == 2, "{text}");
        }
        let json = inert_json(&format!("{event:#}"));
        assert!(!json.contains(['\u{1b}', '\u{9b}', '\u{202e}']));
        assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), event);
    }

    #[test]
    fn no_cell_is_a_formula() {
        for (text, expected) in [("=1+1", "'=1+1"), (" @a", "' @a"), ("a;-1", "a;'-1"), ("a=b", "a=b")] {
            assert_eq!(not_a_formula(text), expected);
        }
    }
}
