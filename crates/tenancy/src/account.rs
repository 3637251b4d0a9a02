//! Accounts: the view that shows each caller its own, and their status.

mod status;
mod unread;
mod view;

pub(crate) use self::status::controller;
pub(crate) use self::unread::UnreadAccounts;
pub(crate) use self::view::AccountView;
