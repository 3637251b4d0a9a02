//! What can be said of a Template without a cluster.

use serde_json::Value;
use stallage_api::FieldError;
use stallage_api::config::Template;

use crate::admission::not_offered;
use crate::render;
pub use crate::render::Inputs;

/// Why the values for the Template's chart are unusable, if they are.
pub fn values_fault(template: &Template) -> Option<FieldError> {
    let cause = render::helm_values(template.content.resources.helm.as_ref()?).err()?;
    Some(FieldError::new("resources.helm.values", format!("Invalid value: {cause}")))
}

/// Why the members of `account` may not deploy the Template, if they may not.
pub fn objection(template: &Template, account: Option<&str>) -> Option<String> {
    (!template.is_offered_to(account)).then(|| not_offered(template, account))
}

/// The manifests with their placeholders replaced. Charts and copies need a network, and are left out.
pub fn render(template: &Template, inputs: &Inputs<'_>) -> Result<Vec<Value>, String> {
    render::draft(template, inputs).map(|draft| draft.rendering.manifests).map_err(|failure| failure.message)
}
