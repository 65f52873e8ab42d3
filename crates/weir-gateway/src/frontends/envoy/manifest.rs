//! Finds the domains in a file, which is one of the original's or a Kubernetes manifest that holds some.

use std::rc::Rc;

use super::{
    fields::{Fields, Problem},
    yaml::{Node, Reader, Value},
};

/// The top of each domain. Lines are those of the file itself.
pub(super) fn domains(text: &str) -> Result<Vec<Rc<Node>>, Problem> {
    let mut reader = Reader::default();
    let documents = reader.parse(text, 1)?;
    let is_resource = |top: &Rc<Node>| Fields::of(top).is_ok_and(|top| top.get("apiVersion").is_some());
    if !documents.iter().any(is_resource) {
        return Ok(vec![only(documents, 1)?]);
    }
    let mut domains = Vec::new();
    for document in &documents {
        read_resource(document, &mut reader, &mut domains)?;
    }
    if domains.is_empty() {
        return Err((
            1,
            "no ConfigMap here has a file with `domain:` in its `data`; is it the right one?".to_owned(),
        ));
    }
    Ok(domains)
}

/// A manifest often has the Deployment too, and files for other programs. Those are passed over.
fn read_resource(resource: &Node, reader: &mut Reader, domains: &mut Vec<Rc<Node>>) -> Result<(), Problem> {
    let fields = Fields::of(resource)?;
    match (fields.text("kind")?, fields.get("data")) {
        (None, _) => {
            return Err((
                fields.line,
                "this document has no `kind`; put a domain in a file of its own".to_owned(),
            ));
        }
        (Some("List"), _) => {
            fields.list("items")?.try_for_each(|item| read_resource(item, reader, domains))?
        }
        (Some("ConfigMap"), Some(data)) => {
            for (_, line, file) in Fields::of(data)?.entries {
                if let Value::Text(text, _) = &file.value
                    && has_rules(text)
                {
                    domains.push(only(reader.parse(text, line + 1)?, line)?);
                }
            }
        }
        _ => {}
    }
    Ok(())
}

fn has_rules(text: &str) -> bool {
    let starts = |line: &str| {
        let line = line.trim_start_matches(['{', '"']);
        line.starts_with("domain") || line.starts_with("descriptors")
    };
    text.lines().any(starts)
}

/// The one document of a file that starts at this `line`.
fn only(documents: Vec<Rc<Node>>, line: usize) -> Result<Rc<Node>, Problem> {
    match &documents[..] {
        [] => Err((line, "the file is empty; start it with `domain: NAME`, or remove it".to_owned())),
        [top] => Ok(top.clone()),
        [_, second, ..] => Err((
            second.line,
            "a second document starts here; put each domain in a file of its own".to_owned(),
        )),
    }
}
