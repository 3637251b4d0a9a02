//! Accounts: the view that shows each caller its own, and their status.

mod status;
mod view;

pub(crate) use self::status::controller;
pub(crate) use self::view::AccountView;
