//! The policy that Stallage recommends.

/// How much of a write is recorded. Reads, Secrets, ConfigMaps, tokens and reviews never have bodies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Depth {
    /// Who did what to which object.
    Metadata,
    /// Also what was sent.
    #[default]
    Request,
    /// Also what was stored.
    RequestResponse,
}

/// An audit policy, as YAML.
pub fn policy(depth: Depth) -> String {
    let writes = |level| {
        format!("# Writes, with their bodies.\n- level: {level}\n  verbs: [create, update, patch, delete]\n")
    };
    let writes = match depth {
        Depth::Metadata => String::new(),
        Depth::Request => writes("Request"),
        Depth::RequestResponse => writes("RequestResponse"),
    };
    format!("{}{writes}# Everything else.\n- level: Metadata\n", include_str!("standard.yaml"))
}
