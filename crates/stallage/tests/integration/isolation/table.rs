//! Reading `matrix.txt`.

const WRITES: &str = "create,update,patch,delete,deletecollection";

/// One verb on one object.
#[derive(Debug)]
pub(super) struct Row {
    /// The path of a group's version.
    pub(super) api: &'static str,
    /// As RBAC spells it, so it may end in a subresource.
    pub(super) resource: &'static str,
    pub(super) object: &'static str,
    /// What a write changes, if not an annotation. On a list, `everywhere` leaves out the namespace.
    pub(super) change: &'static str,
    pub(super) verb: String,
    /// For each place, a letter for each role.
    pub(super) cells: [&'static str; 3],
}

impl Row {
    /// A view answers everyone and filters. RBAC allows a list by the name that it selects, or not at all.
    pub(super) fn is_filtered(&self) -> bool {
        ["tenancy.kiosk.sh", "audit.stallage.dev"].iter().any(|group| self.api.contains(group))
    }
}

pub(super) fn rows() -> Vec<Row> {
    let (mut rows, mut apis) = (Vec::new(), Vec::new());
    for line in include_str!("matrix.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let words: Vec<&str> = line.split_whitespace().collect();
        if line.starts_with('/') {
            apis = words;
            continue;
        }
        let [resource, object, verbs, own, other, none] = words[..] else { panic!("cannot read {line:?}") };
        let (object, change) = object.split_once('+').unwrap_or((object, ""));
        let verbs = match verbs {
            "all" => format!("get,list,watch,{WRITES}"),
            "write" => WRITES.into(),
            verbs => verbs.into(),
        };
        for api in &apis {
            let row = |verb: &str| Row {
                api,
                resource,
                object,
                change,
                verb: verb.into(),
                cells: [own, other, none],
            };
            rows.extend(verbs.split(',').map(row));
        }
    }
    rows
}
