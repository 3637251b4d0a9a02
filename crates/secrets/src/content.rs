//! From fetched values to what a Secret should hold.

use std::collections::BTreeMap;

use stallage_api::keys;
use stallage_api::secrets::{
    EntrySet, ExternalSecret, MergePolicy, TemplateAs, TemplateTarget, is_secret_key,
};

use crate::failure::Failure;
use crate::template::{Engine, read_yaml};
use crate::values::{self, Values};

/// What the stores returned for one ExternalSecret. Not `Debug`, since it holds values.
#[derive(Default)]
pub(crate) struct Fetched {
    /// One for each entry of `dataFrom`, under the store's own keys.
    pub(crate) sets: Vec<Values>,
    pub(crate) singles: Values,
    /// The templates that `templateFrom` leads to, in order.
    pub(crate) templates: Vec<Source>,
}

pub(crate) struct Source {
    pub(crate) target: TemplateTarget,
    pub(crate) yields: TemplateAs,
    pub(crate) key: String,
    pub(crate) text: String,
}

impl Fetched {
    pub(crate) fn is_empty(&self) -> bool {
        self.singles.is_empty() && self.sets.iter().all(Values::is_empty)
    }
}

/// What one ExternalSecret puts in its Secret.
#[derive(Default)]
pub(crate) struct Content {
    pub(crate) data: Values,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) annotations: BTreeMap<String, String>,
}

impl Content {
    /// Whether [`Self::compose`] may take long.
    pub(crate) fn is_laborious(external: &ExternalSecret) -> bool {
        external.spec.target.template.is_some()
            || external.spec.data_from.iter().any(|set| !set.rewrite.is_empty())
    }

    pub(crate) fn compose(external: &ExternalSecret, fetched: Fetched) -> Result<Self, Failure> {
        let (engine, mut values) = (Engine::default(), Values::new());
        for (index, (set, found)) in external.spec.data_from.iter().zip(fetched.sets).enumerate() {
            values.extend(
                rename(&engine, set, found)
                    .map_err(|failure| failure.at(format!("spec.dataFrom[{index}]")))?,
            );
        }
        values.extend(fetched.singles);

        let Some(template) = &external.spec.target.template else {
            let metadata = &external.metadata;
            let [labels, annotations] = [&metadata.labels, &metadata.annotations].map(|map| {
                map.clone().into_iter().flatten().filter(|(key, _)| !is_stallage_key(key)).collect()
            });
            return Self { data: values, labels, annotations }.checked();
        };
        let inline = [
            (TemplateTarget::Data, &template.data),
            (TemplateTarget::Labels, &template.metadata.labels),
            (TemplateTarget::Annotations, &template.metadata.annotations),
        ];
        let inline = inline.into_iter().flat_map(|(target, map)| {
            map.iter().map(move |(key, text)| Source {
                target,
                yields: TemplateAs::Values,
                key: key.clone(),
                text: text.clone(),
            })
        });
        let sources: Vec<Source> = fetched.templates.into_iter().chain(inline).collect();
        let mut content = Self::default();
        if template.merge_policy == MergePolicy::Merge
            || sources.iter().all(|it| it.target != TemplateTarget::Data)
        {
            content.data.clone_from(&values);
        }
        for source in sources {
            content
                .add(&engine, &source, &values)
                .map_err(|failure| failure.at(format!("template {:?}", source.key)))?;
        }
        content.checked()
    }

    fn add(&mut self, engine: &Engine, source: &Source, values: &Values) -> Result<(), Failure> {
        let output = engine.render(&source.text, values)?;
        let entries = match source.yields {
            TemplateAs::Values => vec![(source.key.clone(), output)],
            TemplateAs::KeysAndValues => {
                let map: Option<BTreeMap<String, String>> = std::str::from_utf8(&output)
                    .ok()
                    .and_then(read_yaml)
                    .ok_or_else(|| Failure::invalid("it does not yield a YAML map of strings"))?;
                map.into_iter().flatten().map(|(key, value)| (key, value.into())).collect()
            }
        };
        let as_text = |(key, value): (String, Vec<u8>)| (key, String::from_utf8_lossy(&value).into_owned());
        match source.target {
            TemplateTarget::Data => self.data.extend(entries),
            TemplateTarget::Labels => self.labels.extend(entries.into_iter().map(as_text)),
            TemplateTarget::Annotations => self.annotations.extend(entries.into_iter().map(as_text)),
        }
        Ok(())
    }

    fn checked(self) -> Result<Self, Failure> {
        // A template can make a key from a value, so the key is not quoted.
        if !self.data.keys().all(|key| is_secret_key(key)) {
            return Err(Failure::invalid(
                "a rewrite or template yields a key that a Secret cannot have: use 1 to 253 letters, digits, '-', '_' or '.'",
            ));
        }
        if self.labels.contains_key(keys::PROTECTED)
            || self.annotations.keys().any(|key| is_stallage_key(key))
        {
            return Err(Failure::invalid(
                "the template sets a label or annotation of Stallage's own: remove it",
            ));
        }
        if self.data.values().map(Vec::len).sum::<usize>() > 1 << 20 {
            return Err(Failure::invalid("the values are over the 1 MiB that a Secret can hold"));
        }
        Ok(self)
    }
}

fn is_stallage_key(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    ["stallage.dev", "kiosk.sh"]
        .iter()
        .any(|own| domain.strip_suffix(own).is_some_and(|sub| sub.is_empty() || sub.ends_with('.')))
}

/// Applies the set's rewrites to its keys, or else its conversion.
fn rename(engine: &Engine, set: &EntrySet, found: Values) -> Result<Values, Failure> {
    let mut keys: Vec<String> = found.keys().cloned().collect();
    for step in &set.rewrite {
        let regexp = step
            .regexp
            .as_ref()
            .map(|it| values::regexp(&it.source).map(|source| (source, &it.target)))
            .transpose()?;
        for key in &mut keys {
            if key.len() > 2048 || regexp.as_ref().is_some_and(|(_, target)| target.len() > 2048) {
                return Err(Failure::invalid("a key or a rewrite's target is too long"));
            }
            if let Some((source, target)) = &regexp {
                *key = source.replace_all(key, target.as_str()).into_owned();
            } else if let Some(transform) = &step.transform {
                let output =
                    engine.render(&transform.template, &[("value".into(), key.clone().into())].into())?;
                *key = String::from_utf8_lossy(&output).into_owned();
            }
            // So that many keys cannot all swell before one is refused.
            key.truncate(key.floor_char_boundary(4096));
            key.shrink_to_fit();
        }
    }
    let conversion = set
        .extract
        .as_ref()
        .map(|it| it.conversion_strategy)
        .or(set.find.as_ref().map(|it| it.conversion_strategy));
    let mut renamed = Values::new();
    for (key, (original, value)) in keys.into_iter().zip(found) {
        let key =
            if set.rewrite.is_empty() { values::convert(&key, conversion.unwrap_or_default()) } else { key };
        if renamed.insert(key, value).is_some() {
            return Err(Failure::invalid(format!(
                "key {original:?} gets the same name as another: keep them apart with rewrite"
            )));
        }
    }
    Ok(renamed)
}
