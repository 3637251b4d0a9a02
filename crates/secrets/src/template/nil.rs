//! Go prints nil as `<no value>`, which must never pass for a password.

use gotmpl::parse::{CommandNode, Expr, ListNode, Node, Number};
use gotmpl::{TemplateError, Value};

use super::OURS;

/// The name of [`check`]. A template that calls it by itself is refused.
pub(super) const CHECK: &str = "printed";
pub(super) const MESSAGE: &str = "there is no value to print: check the key and the JSON, or use default";
/// The functions that would spell nil out.
pub(super) const PRINTERS: [&str; 7] = ["print", "println", "printf", "html", "js", "urlquery", "toString"];

/// Pipes each action that prints into [`check`].
pub(super) fn guard(list: &mut ListNode) {
    for node in &mut list.nodes {
        match node {
            Node::List(list) => guard(list),
            Node::If(branch) | Node::Range(branch) | Node::With(branch) => {
                std::iter::once(&mut branch.body).chain(&mut branch.else_body).for_each(guard);
            }
            Node::Action(action) if action.pipe.decl.is_empty() => {
                let pos = action.pos;
                let line = Number::Int(pos.line.try_into().unwrap_or_default());
                let args = vec![Expr::Identifier(pos, CHECK.into()), Expr::Number(pos, line)];
                action.pipe.commands.push(CommandNode { pos, args });
            }
            _ => {}
        }
    }
}

/// Takes a line's number and a value, and passes the value on.
pub(super) fn check(arguments: &[Value]) -> Result<Value, TemplateError> {
    match arguments {
        [line, Value::Nil] => Err(TemplateError::Exec(format!("{OURS}line {line}: {MESSAGE}"))),
        _ => Ok(arguments.last().cloned().unwrap_or(Value::Nil)),
    }
}
