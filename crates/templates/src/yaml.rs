//! YAML, read as Kubernetes reads it.

use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Options};
use stallage_api::config::list_items;

/// The most that one instance may render.
pub(crate) const MOST_BYTES: usize = 16 << 20;

fn options() -> Options {
    serde_saphyr::options! {
        legacy_octal_numbers: true,
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        // The text may be a Secret's.
        with_snippet: false,
    }
}

/// One document. An empty one is null.
pub(crate) fn value(text: &str) -> Result<Value, String> {
    serde_saphyr::from_str_with_options(text, options()).map_err(|error| error.to_string())
}

/// The objects in a stream of documents. A `List` stands for its items.
pub(crate) fn objects(text: &str) -> Result<Vec<Value>, String> {
    let mut options = options();
    // Operators' charts bring megabytes of CRDs.
    options.budget =
        serde_saphyr::budget! { max_nodes: 2_000_000, max_events: 4_000_000, max_documents: 10_000 };
    let documents: Vec<Value> =
        serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| error.to_string())?;
    let each = |document: Value| list_items(&document).cloned().unwrap_or_else(|| vec![document]);
    Ok(documents.into_iter().filter(|document| !document.is_null()).flat_map(each).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn reads_what_charts_print() {
        let text = "---\n# only a comment\n---\nmode: 0644\na: 1\na: 2\n---\nkind: List\nitems: [{b: yes}]\n";
        assert_eq!(objects(text).unwrap(), [json!({ "mode": 420, "a": 2 }), json!({ "b": true })]);
    }
}
