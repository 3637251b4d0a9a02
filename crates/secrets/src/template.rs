//! Go templates, with no I/O and with bounds on time, memory and output.
//!
//! Its `shape` is judged before it is parsed. A template cannot call another, so it runs at most its size times its
//! loops' iterations. Whatever makes a new value is a function of ours, which pays from a [`Meter`].

mod formats;
mod functions;
mod held;
mod meter;
mod nil;
mod regexps;
mod shape;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use gotmpl::parse::{Expr, ListNode, Node, Parser, PipeNode, TextNode};
use gotmpl::{MissingKey, Template, TemplateError, Value};
use stallage_api::FieldError;
use stallage_api::secrets::{ExternalSecretSpec, Regexp};

pub(crate) use self::formats::read_yaml;
use self::meter::{Meter, Outcome, affordable};
use crate::failure::Failure;
use crate::values::Values;

const NAME: &str = "template";
const MAX_OUTPUT: usize = 1 << 20;
const MAX_ITERATIONS: usize = 10_000;
const MAX_STEPS: usize = 6_000_000;
/// What a token takes once it is parsed.
const TOKEN_BYTES: usize = 400;
/// How many faulty templates of one object are named.
const MAX_FAULTS: usize = 32;
/// The engine's own functions that make nothing new.
const FREE: [&str; 5] = ["and", "or", "not", "len", "index"];
/// Templates work on text, so a byte that is not UTF-8 travels as a private-use character from here on.
const RAW_BYTES: u32 = 0x10_FF00;

/// Renders the templates of one sync, on one allowance.
#[derive(Default)]
pub(crate) struct Engine(Arc<Meter>);

/// Values as a template's dot.
pub(crate) struct Fields(Value);

impl Engine {
    pub(crate) fn fields(&self, values: Values) -> Result<Fields, Failure> {
        let mut held = self.0.held.lock();
        let field = |(key, value): (String, Vec<u8>)| {
            let value = text(&value)?;
            held.add(&value)?;
            Ok((key.into(), value))
        };
        let fields: Outcome<BTreeMap<_, _>> = values.into_iter().map(field).collect();
        let fields = Value::Map(Arc::new(fields.map_err(Failure::invalid)?));
        held.add(&fields).map_err(Failure::invalid)?;
        Ok(Fields(fields))
    }

    pub(crate) fn render(&self, source: &str, Fields(fields): &Fields) -> Result<Vec<u8>, Failure> {
        self.check_time()?;
        let tokens = shape::measure(source)?;
        self.0.held.lock().set_tree(tokens * TOKEN_BYTES).map_err(Failure::invalid)?;
        let (mut tree, Survey { functions }) = parse(source)?;
        if tree.is_empty_tree() {
            return Ok(Vec::new());
        }
        let mut template = Template::new(NAME).func(nil::CHECK, nil::check);
        for name in functions {
            let (meter, function) = (self.0.clone(), name.clone());
            template = template.func(&name, move |arguments| {
                meter
                    .call(&function, arguments)
                    .map_err(|why| TemplateError::Exec(format!("{OURS}{function}: {why}")))
            });
        }
        nil::guard(&mut tree);
        let iterations = (MAX_STEPS / tokens.max(1)).clamp(1, MAX_ITERATIONS);
        let template = template
            .add_parse_tree(NAME, tree)
            .missing_key(MissingKey::Error)
            .max_range_iters(iterations as u64);
        let mut output = Output { text: String::new(), meter: &self.0 };
        if let Err(error) = template.execute_template_fmt(&mut output, NAME, fields) {
            self.check_time()?;
            return Err(describe(&error, source, iterations));
        }
        self.0.pay(output.text.len()).map_err(Failure::invalid)?;
        Ok(bytes(&output.text))
    }

    /// A rewrite by a regular expression, on the templates' clock.
    pub(crate) fn replace_all(&self, pattern: &Regexp, input: &str, new: &str) -> Result<String, Failure> {
        self.check_time()?;
        let replaced =
            pattern.check_search(input).and_then(|()| regexps::replace_all(pattern, input, new, &self.0));
        replaced.map_err(Failure::invalid)
    }

    fn check_time(&self) -> Result<(), Failure> {
        self.0.check_time().map_err(Failure::invalid)
    }
}

/// Marks the errors of our own functions, which quote no value. The engine's own can.
const OURS: &str = "\0";

fn describe(error: &TemplateError, source: &str, iterations: usize) -> Failure {
    Failure::invalid(match error {
        TemplateError::MissingKey { key } if source.contains(key.as_str()) => {
            format!("the template uses the key {key:?}, which was not fetched")
        }
        TemplateError::Exec(message) if message.starts_with(OURS) => {
            format!("the template fails in {}", &message[1..])
        }
        TemplateError::UndefinedVariable(name) => format!("the template does not define {name}"),
        TemplateError::RangeIterLimit => {
            format!(
                "the template loops too often: one of its size may take {iterations} turns in all; range over less"
            )
        }
        TemplateError::Write => {
            "the template yields more than 1 MiB, which no Secret can hold: make it yield less".into()
        }
        _ => "the template applies a function, field or range to the wrong kind of value".into(),
    })
}

/// The faults of the templates that `spec` holds itself. No further one is parsed once `is_wanted` turns false.
pub(crate) fn faults(spec: &ExternalSecretSpec, is_wanted: &dyn Fn() -> bool) -> Vec<FieldError> {
    let mut sources: Vec<(String, &String)> = Vec::new();
    if let Some(template) = &spec.target.template {
        let metadata = &template.metadata;
        for (part, map) in [
            ("data", &template.data),
            ("metadata.labels", &metadata.labels),
            ("metadata.annotations", &metadata.annotations),
        ] {
            sources.extend(
                map.iter().map(|(key, source)| (format!("spec.target.template.{part}[{key}]"), source)),
            );
        }
        let literals = template.template_from.iter().filter_map(|from| from.literal.as_ref());
        sources.extend(literals.map(|source| ("spec.target.template.templateFrom".into(), source)));
    }
    let transforms =
        spec.data_from.iter().flat_map(|set| &set.rewrite).filter_map(|step| step.transform.as_ref());
    sources.extend(transforms.map(|transform| ("spec.dataFrom.rewrite".into(), &transform.template)));
    let fault = |(field, source): (String, &String)| {
        shape::measure(source)
            .and_then(|_| parse(source))
            .err()
            .map(|why| FieldError::new(field, why.to_string()))
    };
    sources.into_iter().take_while(|_| is_wanted()).filter_map(fault).take(MAX_FAULTS).collect()
}

/// The shape of `source` must have been judged, since all that follows recurses.
fn parse(source: &str) -> Result<(ListNode, Survey), Failure> {
    // The parser's message can quote the source, which may come from a Secret.
    let (mut tree, _) =
        Parser::new(source, "{{", "}}").and_then(Parser::parse).map_err(|error| match error {
            TemplateError::Parse { line, col, .. } | TemplateError::Lex { line, col, .. } => {
                Failure::invalid(format!(
                    "the template has a syntax error at line {line}, column {col}: check the quotes and parentheses \
                     there, and write index . \"a-b\" for a key that is not a plain word"
                ))
            }
            _ => Failure::invalid("the template has a syntax error"),
        })?;
    let mut survey = Survey::default();
    survey.survey(&mut tree)?;
    Ok((tree, survey))
}

#[derive(Default)]
struct Survey {
    /// Those that the template calls, and that are ours to provide.
    functions: Vec<String>,
}

impl Survey {
    /// Also begins each block with an empty text, so that every turn of a loop makes [`Output`] read the clock.
    fn survey(&mut self, list: &mut ListNode) -> Result<(), Failure> {
        list.nodes.iter_mut().try_for_each(|node| match node {
            Node::List(list) => self.survey(list),
            Node::Action(action) => self.survey_pipe(&action.pipe),
            Node::If(branch) | Node::Range(branch) | Node::With(branch) => {
                self.survey_pipe(&branch.pipe)?;
                branch.body.nodes.insert(0, Node::Text(TextNode { pos: branch.pos, text: "".into() }));
                std::iter::once(&mut branch.body)
                    .chain(&mut branch.else_body)
                    .try_for_each(|body| self.survey(body))
            }
            Node::Template(_) | Node::Define(_) => Err(Failure::invalid(shape::NO_CALLS)),
            Node::Text(_) | Node::Break(_) | Node::Continue(_) => Ok(()),
        })
    }

    fn survey_pipe(&mut self, pipe: &PipeNode) -> Result<(), Failure> {
        pipe.commands
            .iter()
            .flat_map(|command| &command.args)
            .try_for_each(|argument| self.survey_expression(argument))
    }

    fn survey_expression(&mut self, expression: &Expr) -> Result<(), Failure> {
        match expression {
            Expr::Pipe(_, pipe) => self.survey_pipe(pipe),
            Expr::Chain(_, inner, _) => self.survey_expression(inner),
            Expr::Identifier(_, name) if FREE.contains(&name.as_str()) => Ok(()),
            Expr::Identifier(_, name) if functions::exists(name) => {
                if !self.functions.iter().any(|known| known == name.as_str()) {
                    self.functions.push(name.to_string());
                }
                Ok(())
            }
            Expr::Identifier(_, name) => Err(Failure::invalid(format!(
                "Stallage does not implement the template function {:?}",
                name.as_str()
            ))),
            _ => Ok(()),
        }
    }
}

struct Output<'a> {
    text: String,
    meter: &'a Meter,
}

impl fmt::Write for Output<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.text.len() + text.len() > MAX_OUTPUT || self.meter.check_time().is_err() {
            return Err(fmt::Error);
        }
        self.text.push_str(text);
        Ok(())
    }
}

/// Any bytes as a template's string. [`bytes`] gives them back exactly.
fn text(bytes: &[u8]) -> Outcome<Value> {
    let raw = |byte: u8| char::from_u32(RAW_BYTES + u32::from(byte));
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            if u32::from(letter) < RAW_BYTES {
                text.push(letter);
            } else {
                text.extend(letter.to_string().bytes().filter_map(raw));
                affordable(1, text.len())?;
            }
        }
        text.extend(chunk.invalid().iter().copied().filter_map(raw));
        affordable(1, text.len())?;
    }
    Ok(Value::String(text.into()))
}

fn bytes(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for letter in text.chars() {
        match u32::from(letter).checked_sub(RAW_BYTES).and_then(|byte| u8::try_from(byte).ok()) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    const BINARY: &[u8] = b"\xff\x00\xf4\x8f\xbc\x81";

    fn render(source: &str) -> Result<Vec<u8>, Failure> {
        let values = [
            ("user", &b"admin"[..]),
            ("pass", b"hunter2"),
            ("json", br#"{"a":[1,2],"b":"x"}"#),
            ("bin", BINARY),
        ];
        let engine = Engine::default();
        engine.render(source, &engine.fields(values.map(|(key, value)| (key.into(), value.into())).into())?)
    }

    #[test]
    fn renders_as_go_and_sprig_do() {
        for (source, expected) in [
            ("", ""),
            (r#"{{ printf "%s:%s" .user .pass | b64enc }}"#, "YWRtaW46aHVudGVyMg=="),
            (r#"{{ .user | upper | trimPrefix "AD" | quote }}"#, r#""MIN""#),
            (r#"{{ index . "none" | default "d" }}"#, "d"),
            (
                r#"{{ $j := fromJson .json }}{{ $j.a | join "+" }} {{ toJson $j }}"#,
                r#"1+2 {"a":[1,2],"b":"x"}"#,
            ),
            (r#"{{ dict "k" .user | toYaml | nindent 2 }}"#, "\n  k: admin"),
            (r#"{{ range splitList "," "a,b" }}{{ if eq . "b" }}[{{ . }}]{{ end }}{{ end }}"#, "[b]"),
            (r#"{{ (split ":" "h:5")._1 | atoi | add 1 }}"#, "6"),
            (r#"{{ regexReplaceAll "(a)d" .user "${1}x" | trunc 3 }}"#, "axm"),
            (r#"{{ $j := fromJson .json }}{{ dig "b" "d" $j }}{{ dig "b" "c" "d" $j }}"#, "xd"),
            (
                r#"{{ $j := fromJson .json }}{{ toJson (pick $j "b") }}{{ omit $j "b" | keys | first }}"#,
                r#"{"b":"x"}a"#,
            ),
            (r#"{{ concat (list "" 1) (regexFindAll "[mn]" .user -1) | compact | rest | join "" }}"#, "mn"),
            (r#"{{ $x := index . "none" }}{{ if $x }}{{ $x }}{{ end }}{{ "<no value>" }}"#, "<no value>"),
            (r#"{{ regexReplaceAllLiteral `\w{1,32}n` .user "${1}" }}"#, "${1}"),
            (r#"{{ regexSplit "m" .user -1 | join "," }} {{ regexMatch `^\d` .user }}"#, "ad,in false"),
            (r#"{{ regexReplaceAll `\s+` (repeat 40000 "abcd\n") "" | len }}"#, "160000"),
            (r#"{{ kindIs "map" (fromJson .json) }} {{ kindIs "slice" .user }}"#, "true false"),
            (r#"{{ fromYaml "a: &a [1]\nb: *a" | toJson }}"#, r#"{"a":[1],"b":[1]}"#),
            (
                r#"{{ $s := "" }}{{ range 1000 }}{{ $s = print $s (repeat 50 "x") }}{{ end }}{{ len $s }}"#,
                "50000",
            ),
            ("{{ $l := list }}{{ range 1000 }}{{ $l = append $l $.pass }}{{ end }}{{ len $l }}", "1000"),
            ("{{ max 1 (mod 7 4) }}", "3"),
            ("{{ sha256sum .user | substr 0 8 }}", "8c6976e5"),
        ] {
            assert_eq!(render(source).map(String::from_utf8), Ok(Ok(expected.into())), "{source}");
        }
        assert_eq!(render("{{ .bin }}{{ .bin | b64enc | b64dec }}").unwrap(), BINARY.repeat(2));
    }

    #[test]
    fn a_part_of_a_value_counts_for_as_long_as_it_is_kept() {
        for keep in [
            "{{ $NAME := repeat 150000 .pass }}",
            "{{ $NAME := first (list (repeat 150000 .pass)) }}",
            "{{ $NAME := 0 }}{{ range $key, $_ := dict (repeat 150000 .pass) 0 }}{{ $NAME = $key }}{{ end }}",
        ] {
            let apart: Vec<_> = (0..9).map(|index| keep.replace("NAME", &format!("v{index}"))).collect();
            assert!(render(&apart.concat()).unwrap_err().to_string().contains("8 MiB of memory"), "{keep}");
            assert_eq!(render(&keep.repeat(9)), Ok(Vec::new()), "{keep}");
        }
    }

    #[test]
    fn failures_are_bounded_and_quote_no_value() {
        for (source, expected) in [
            ("{{ .none }}", r#"the key "none""#),
            ("\n{{ index . \"db-pass\" }}", "line 2: there is no value"),
            (
                "{{ range 1 }}{{ if false }}{{ else }}{{ fromJson $.pass }}{{ end }}{{ end }}",
                "there is no value",
            ),
            (r#"{{ printf "%s" (index . "none") }}"#, "printf: there is no value"),
            (r#"{{ index . "none" | urlquery }}"#, "urlquery: there is no value"),
            (r#"{{ regexMatch "(.{99}){9}" (repeat 99999 .pass) }}"#, "too large for an input"),
            (r#"{{ env "HOME" }}"#, r#"function "env""#),
            (
                r#"{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}"#,
                "define, template and block",
            ),
            ("{{ .pass", "syntax error at line 1"),
            ("{{ range 100000 }}{{ range 100000 }}{{ end }}{{ end }}", "loops too often"),
            ("{{ $x := .pass }}{{ range 99 }}{{ $x = print $x $x }}{{ end }}", "too large"),
            ("{{ $x := list }}{{ range 99 }}{{ $x = list $x $x }}{{ end }}", "too large"),
            ("{{ repeat 999999999999 .pass }}", "too large"),
            (r#"{{ printf (repeat 9999 "%60000[1]s") .pass }}"#, "too large"),
            ("{{ $x := repeat 9999 .pass }}{{ range 99 }}{{ $x }}{{ end }}", "more than 1 MiB"),
            (r#"{{ printf (repeat 9999 "%-[1]*[2]s") 60000 .pass }}"#, "too large"),
            ("{{ $x := list }}{{ range 99 }}{{ $x = list $x }}{{ end }}", "more than 64 levels deep"),
            (r#"{{ fromJson (print (repeat 999 "[") (repeat 999 "]")) }}"#, "more than 64 levels deep"),
            (r#"{{ fromYaml (repeat 999 "- ") }}"#, "more than 64 levels deep"),
            (r#"{{ fromJson (print "[" (repeat 9999 `{"a":0},`) "0]") }}"#, "more than 6 MiB"),
            ("{{ mustFromJson .pass }}", "fails in mustFromJson"),
            ("{{ range .pass }}{{ end }}{{ .pass.x }}", "wrong kind of value"),
        ] {
            let message = render(source).unwrap_err().to_string();
            assert!(message.contains(expected) && !message.contains("hunter2"), "{source}: {message}");
        }
    }
}
