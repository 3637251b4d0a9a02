//! Why a sync, or a step of one, failed.

use std::fmt;

const MAX_MESSAGE: usize = 2000;

/// Its message goes to status and Events, so it names keys and causes, and never quotes a value or a reply.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Failure {
    pub(crate) kind: Kind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The store said, in so many words, that the key does not exist. Only this can remove anything.
    NotFound,
    /// The store did not accept the credentials.
    Denied,
    /// An object asks for what is wrong or not allowed.
    Invalid,
    Unavailable,
}

impl Failure {
    pub(crate) fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn not_found() -> Self {
        Self::new(Kind::NotFound, "not found in the store")
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(Kind::Unavailable, message)
    }

    /// The message, cut to what a status or an annotation should hold.
    pub(crate) fn shortened(&self) -> String {
        self.message.chars().take(MAX_MESSAGE).collect()
    }

    /// Says what was being done.
    pub(crate) fn at(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }
}

impl From<stallage_platform::Error> for Failure {
    fn from(error: stallage_platform::Error) -> Self {
        Self::unavailable(error.to_string())
    }
}
