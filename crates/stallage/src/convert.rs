//! `stallage convert`: native webhook configurations into SpaceWebhooks, from standard input to standard output.

mod rewrite;

use std::io::{self, Write};

use anyhow::Context;
use serde_json::Value;
use stallage_api::text::{could_steer, printable};

use self::rewrite::{Choices, is_configuration, rewrite};
use crate::client::Format;
use crate::input::{self, Document, Memory};

#[derive(clap::Args)]
#[command(
    after_help = "Everything else passes through as it is. What cannot be kept is listed on standard error, and in the \
    annotation stallage.dev/not-kept.\n\nExamples:\n  helm template operator ./chart | stallage convert | kubectl apply -f -\n  \
    helm install operator ./chart --post-renderer stallage-convert"
)]
pub(crate) struct Options {
    #[command(flatten)]
    choices: Choices,
}

pub(crate) fn run(options: &Options) -> anyhow::Result<()> {
    let stream = input::read(io::stdin().lock()).context("cannot read standard input")?;
    let documents =
        input::documents(&stream, &mut Memory::default()).context("cannot read standard input")?;
    let parsed: Vec<Vec<Value>> = documents.iter().map(Document::objects).collect::<Result<_, _>>()?;
    let all: Vec<&Value> = parsed.iter().flatten().collect();

    // Nothing is written until all has been converted, so that a failure cannot install half a chart.
    let mut output = Vec::new();
    for (document, objects) in documents.iter().zip(&parsed) {
        if !objects.iter().any(is_configuration) && !could_steer(document.text) {
            let end = if document.text.ends_with('\n') { "" } else { "\n" };
            write!(output, "---\n{}{end}", document.text)?;
            continue;
        }
        for object in objects {
            let (converted, losses) = if is_configuration(object) {
                rewrite(object, &all, &options.choices)
                    .with_context(|| format!("cannot convert the document at line {}", document.line))?
            } else {
                (Some(object.clone()), Vec::new())
            };
            for loss in losses {
                eprintln!("{}", printable(&format!("not kept: {}: {loss}", object["metadata"]["name"])));
            }
            if let Some(converted) = converted {
                write!(output, "---\n{}", Format::Yaml.text(&converted)?)?;
            }
        }
    }
    Ok(io::stdout().write_all(&output)?)
}
