//! Decides what a request has cost under each limit that has `settle`.

use std::{collections::HashMap, sync::Arc};

use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use parking_lot::Mutex;
use tower_weir::{
    Allowed, Rules,
    internal::{self, CostSource, Prices, RefundIfUnsent},
};

use super::{costs::Costs, documents::Documents, json::units, prompt::Prompt, request::Endpoint};

/// The limits that have `settle`, by name.
pub(in crate::frontends::proxy) struct Meters(HashMap<String, Arc<Meter>>);

pub(in crate::frontends::proxy) struct Meter {
    limit: String,
    source: CostSource,
}

impl Meters {
    pub(in crate::frontends::proxy) fn new(rules: &Rules) -> Self {
        let mut meters = HashMap::new();
        for (limit, source) in internal::cost_sources(rules) {
            let limit = limit.name().to_owned();
            if matches!(source, CostSource::Llm(_)) {
                count_estimates(&limit, 0);
            }
            meters.insert(limit.clone(), Arc::new(Meter { limit, source: source.clone() }));
        }
        Self(meters)
    }

    /// Those of the limits that have charged a request.
    pub(in crate::frontends::proxy) fn of(&self, allowed: &Allowed) -> Vec<Arc<Meter>> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let mut meters = Vec::from_iter(
            internal::charged_limits(allowed).filter_map(|limit| self.0.get(limit.name()).cloned()),
        );
        // A request can have several keys under one limit.
        meters.dedup_by(|one, other| Arc::ptr_eq(one, other));
        meters
    }
}

/// It settles when it is dropped, so that no way for a request to end can skip that.
pub(super) struct Settlement {
    pub(super) request: Arc<RefundIfUnsent>,
    /// Each meter, with the cost that a header or a trailer has given it.
    meters: Vec<(Arc<Meter>, Option<u64>)>,
    /// It is `None` if no limit needs the body.
    pub(super) documents: Option<Documents<Costs>>,
    /// It is `None` if the request cannot generate anything, as when it lists the models.
    pub(super) generation: Option<Generation>,
    response: Response,
    has_ended_well: bool,
}

pub(super) struct Generation {
    pub(super) endpoint: Endpoint,
    /// The upload writes to it.
    pub(super) prompt: Arc<Mutex<Documents<Prompt>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Response {
    Awaited,
    Success {
        is_event_stream: bool,
    },
    /// The connection has become a WebSocket, whose messages are not read.
    Upgraded,
    Error,
}

enum Cost {
    Exact(u64),
    Estimated(u64),
    /// The request is not one for tokens, as when it makes an image, so its reservation is its price.
    Reserved,
    /// The reservation stays, for this reason.
    Missing(&'static str),
}

impl Settlement {
    pub(super) fn new(request: Arc<RefundIfUnsent>, meters: Vec<Arc<Meter>>) -> Self {
        let paths = meters.iter().filter_map(|meter| match &meter.source {
            CostSource::Json(path) => Some(path),
            CostSource::Header(_) | CostSource::Llm(_) => None,
        });
        let needs_body = meters.iter().any(|meter| !matches!(meter.source, CostSource::Header(_)));
        Self {
            request,
            documents: needs_body.then(|| Documents::new(Costs::looking_for(paths))),
            meters: meters.into_iter().map(|meter| (meter, None)).collect(),
            generation: None,
            response: Response::Awaited,
            has_ended_well: false,
        }
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = &CostSource> {
        self.meters.iter().map(|(meter, _)| &meter.source)
    }

    pub(super) fn read_head(&mut self, status: StatusCode, headers: &HeaderMap) {
        let content_type = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        self.response = match status.as_u16() {
            101 => Response::Upgraded,
            200..300 => Response::Success {
                is_event_stream: content_type.to_ascii_lowercase().contains("event-stream"),
            },
            _ => Response::Error,
        };
        self.read_fields(headers);
    }

    /// Reads the response's headers or its trailers.
    pub(super) fn read_fields(&mut self, fields: &HeaderMap) {
        if fields.get("grpc-status").is_some_and(|code| code != "0") {
            self.response = Response::Error;
        }
        for (meter, cost) in &mut self.meters {
            if let CostSource::Header(name) = &meter.source {
                let values = fields.get_all(name).iter().filter_map(|value| units(value.to_str().ok()?));
                *cost = values.max().max(*cost);
            }
        }
    }

    /// The client gets one of the gateway's own errors.
    pub(super) fn fail(mut self) {
        self.response = Response::Error;
    }

    /// The response's body has ended as it should.
    pub(super) fn end_well(&mut self) {
        self.has_ended_well = true;
    }

    fn cost(&self, source: &CostSource, in_header: Option<u64>) -> Cost {
        let stated = match (source, &self.documents) {
            _ if !self.request.is_sent() => Some(0),
            (CostSource::Header(_), _) | (_, None) => in_header,
            (CostSource::Json(path), Some(documents)) => documents.visitor.at(path),
            (CostSource::Llm(prices), Some(documents)) => return self.cost_of_tokens(documents, *prices),
        };
        match (stated, self.response) {
            (Some(cost), _) => Cost::Exact(cost),
            (None, Response::Error) => Cost::Exact(0),
            (None, _) if self.has_ended_well => {
                Cost::Missing("the response does not give it as a number from 0 up")
            }
            (None, _) => Cost::Missing("the response was cut off before it gave the cost"),
        }
    }

    fn cost_of_tokens(&self, documents: &Documents<Costs>, prices: Prices) -> Cost {
        let tokens = &documents.visitor.tokens;
        if self.response == Response::Upgraded {
            return Cost::Missing("the messages of a WebSocket are not read");
        }
        let Some(generation) = &self.generation else { return Cost::Exact(0) };
        if let Some(exact) = tokens.exact(self.has_ended_well) {
            return Cost::Exact(exact.cost(prices));
        }
        let has_tokens = tokens.has_generation() || generation.endpoint.generates;
        let has_documents = documents.visitor.whole_documents > 0;
        let is_unreadable = match self.response {
            Response::Error => return Cost::Exact(0),
            _ if !has_tokens && generation.endpoint.counts_tokens => return Cost::Exact(0),
            _ if !has_tokens => return Cost::Reserved,
            Response::Success { is_event_stream: false } if documents.is_events() => !has_documents,
            _ => {
                documents.has_malformed()
                    || self.has_ended_well && documents.is_json() && documents.is_in_document()
            }
        };
        if is_unreadable {
            Cost::Missing("the response is malformed, compressed, or no JSON")
        } else {
            Cost::Estimated(tokens.estimate(generation.prompt.lock().visitor.text_bytes).cost(prices))
        }
    }
}

impl Drop for Settlement {
    fn drop(&mut self) {
        let allowed = self.request.allowed();
        for (meter, in_header) in &self.meters {
            let Meter { limit, source } = &**meter;
            match self.cost(source, *in_header) {
                Cost::Exact(cost) => allowed.reservation(limit).settle(cost),
                Cost::Estimated(cost) => {
                    count_estimates(limit, 1);
                    allowed.reservation(limit).settle(cost);
                }
                Cost::Reserved => {}
                Cost::Missing(cause) => {
                    internal::cost_missing(
                        allowed,
                        format_args!("limit {limit:?} settles by {source}, and {cause}"),
                    );
                }
            }
        }
    }
}

fn count_estimates(limit: &str, count: u64) {
    metrics::counter!("weir_estimated_costs_total", "limit" => limit.to_owned()).increment(count);
}
