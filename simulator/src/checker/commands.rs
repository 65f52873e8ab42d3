//! Follows each command from the instance to Redis and back, and holds the script's replies to the model of the store.

use redis::Value;

use super::{Checker, InstanceId, Rule, instance::Reply, losses::Marker, overrides::Overrides};
use crate::{
    coverage::Path,
    model::{Algorithm, Answer, Counter, Name, Store},
    server::{self, Bytes},
    setup::DEADLINE,
    wire::{self, Operation, Request, Row, Rows, StoredKey},
};

/// No call can still make use of an answer that is older than this.
const REPLIES_KEPT: u64 = 3000;

/// The limiter stops waiting for a command other than the script after this long.
const COMMAND_TIMEOUT: u64 = 1000;

#[derive(Clone)]
pub struct Command {
    pub words: Vec<Bytes>,
    /// What it asks of the limiter's script, if it is a call of that.
    pub requests: Vec<Request>,
    pub(super) receipt: Option<u64>,
    pub(super) sent_at: u64,
    /// Whether it is the `INFO` of a check for lost data.
    is_eviction_check: bool,
}

/// What an instance learns from a reply.
pub enum Received {
    /// For each of the command's requests, the event in which it ran and its answers. Then any count of callers.
    Answers {
        events: Vec<u64>,
        answers: Vec<Vec<Answer>>,
        callers: Option<u64>,
    },
    Overrides(Overrides),
    Resolved {
        has_rows: bool,
    },
    Marker(Marker),
    Evictions(u64),
    /// The time by which overrides end.
    Time(u64),
    /// Lines of the log of lifts.
    Lifts(String),
    Nothing,
}

impl Command {
    pub fn has_receipt(&self) -> bool {
        self.receipt.is_some()
    }

    fn runs(&self, script: &str) -> bool {
        self.words[0] == b"EVAL" && self.words[1] == script.as_bytes()
    }

    pub fn key_count(&self) -> usize {
        match &self.words[0][..] {
            b"EVAL" | b"EVALSHA" => String::from_utf8_lossy(&self.words[2]).parse().expect("a count of keys"),
            _ => 1,
        }
    }
}

impl Checker {
    pub fn sent(&mut self, id: InstanceId, words: Vec<Bytes>) -> Command {
        let is_script =
            words[0] == b"EVALSHA" || words[0] == b"EVAL" && words[1] == weir_lua::SCRIPT.as_bytes();
        let requests = match &words[..] {
            [_, _, _, keys @ .., argument] if is_script => wire::requests(keys, argument),
            _ => Vec::new(),
        };
        for request in &requests {
            self.record(id, "sends", request);
            self.adjustment_sent(id, request);
            self.block_sent(id, request);
            self.check_horizon(id, request);
        }
        let receipt = words.last().filter(|_| is_script).and_then(|argument| wire::receipt(argument));
        let is_eviction_check = words[0] == b"INFO" && self.instances[id].loss_watch.is_checking;
        let command = Command { words, requests, receipt, sent_at: self.now(), is_eviction_check };
        self.instances[id].loss_watch.is_checking = command.runs(weir_lua::MARKER);
        self.receipt_sent(id, &command);
        command
    }

    pub fn ran(&mut self, id: InstanceId, command: &Command, reply: &server::Reply) -> Received {
        let name = String::from_utf8_lossy(&command.words[0]);
        let value = match reply {
            Ok(value) => value,
            Err(error) => return self.refused(id, error),
        };
        if !command.requests.is_empty() {
            let Value::BulkString(rows) = value else { panic!("the script failed: {value:?}") };
            return self.script_ran(id, command, rows);
        }
        if name != "TIME" {
            let key =
                command.words.get(if name == "EVAL" { 3 } else { 1 }).map(|key| String::from_utf8_lossy(key));
            self.record(id, "runs", &(&name, key));
        }
        match &name[..] {
            "DEL" => command.words[1..].iter().for_each(|key| self.deleted(StoredKey::parse(key))),
            "HGETALL" => return Received::Overrides(Overrides::parse(value, self.now())),
            "INFO" if command.is_eviction_check => {
                let info: redis::InfoDict = redis::from_redis_value_ref(value).expect("the reply to INFO");
                return Received::Evictions(info.get("evicted_keys").expect("a count"));
            }
            _ if command.runs("return redis.call('TIME')") && command.words[3].ends_with(b"overrides") => {
                return Received::Time(self.now());
            }
            _ if command.runs(weir_lua::SET_OVERRIDE) => self.last_override_change = self.now(),
            _ if command.runs(weir_lua::RESTORE_OVERRIDES) => self.reach(Path::OverrideRestored),
            _ if command.runs(weir_lua::MARKER) => {
                return Received::Marker(self.marker_ran(id, command, value));
            }
            _ if command.runs(weir_lua::RESOLVE) => {
                return Received::Resolved { has_rows: *value != Value::BulkString(Vec::new()) };
            }
            _ if command.runs(weir_lua::LIFTS) => {
                let (_, lines): (u64, String) = redis::from_redis_value_ref(value).expect("a time and lines");
                self.lift_logged(&String::from_utf8_lossy(&command.words[6]));
                return Received::Lifts(lines);
            }
            _ => {}
        }
        Received::Nothing
    }

    pub fn delivered(&mut self, id: InstanceId, command: &Command, received: Received) {
        let now = self.now();
        if !command.requests.is_empty() && now > command.sent_at + DEADLINE {
            self.reach(Path::LateReply);
        }
        for request in &command.requests {
            self.adjustment_ended(id, request);
        }
        if let Some(number) = command.receipt {
            self.receipt_delivered(id, number);
        }
        let is_in_time = now < command.sent_at + COMMAND_TIMEOUT;
        match received {
            Received::Answers { events, answers, callers } => {
                self.instances[id].replies.retain(|reply| reply.delivered_at + REPLIES_KEPT > now);
                for ((request, answers), event) in command.requests.iter().zip(answers).zip(events) {
                    self.answers_delivered(id, command, request, event, &answers);
                }
                if let Some(callers) = callers {
                    self.callers_counted(id, callers);
                }
            }
            Received::Overrides(overrides) if is_in_time => self.overrides_delivered(id, overrides),
            Received::Resolved { has_rows } if is_in_time => self.resolution_delivered(id, command, has_rows),
            Received::Marker(marker) => self.marker_delivered(id, &command.words[3], marker, is_in_time),
            Received::Evictions(evicted) => self.evictions_delivered(id, evicted, is_in_time),
            Received::Lifts(lines) => self.lifts_delivered(id, &lines, command.sent_at, is_in_time),
            Received::Time(time) if is_in_time => self.instances[id].override_lag = Some(now - time),
            Received::Overrides(_) | Received::Time(_) | Received::Resolved { .. } | Received::Nothing => {}
        }
        self.forget_after_lifted_blocks(id);
        self.review_open_calls(id);
    }

    /// The connection has closed, with the command or its reply still on the way.
    pub fn lost(&mut self, id: InstanceId, command: &Command, path: Path) {
        for request in &command.requests {
            self.record(id, "loses", request);
            self.reach(path);
            self.adjustment_ended(id, request);
            self.adjustment_lost(id, request);
        }
    }

    /// Redis has deleted these keys, each for an expiry at the given time.
    pub fn expired(&mut self, keys: Vec<(Bytes, u64)>) {
        for (name, expiry) in keys {
            let key = StoredKey::parse(&name);
            if self.store.still_needs(key, expiry + 1) {
                let is_billing = name.ends_with(b":bill");
                let text = format!("{} has expired while it still counts", String::from_utf8_lossy(&name));
                self.fail(if is_billing { Rule::Invoice } else { Rule::Admissions }, text);
            }
            self.store.remove(key);
            self.reach(Path::KeyExpires);
        }
    }

    /// Long after the last request, only billing periods and slots may be left, besides what is not a counter.
    pub fn check_keys_have_expired(&mut self, names: &[Bytes]) {
        for name in names {
            let (StoredKey::Counter(counter) | StoredKey::Tenant(counter, _)) = StoredKey::parse(name) else {
                continue;
            };
            if !matches!(
                self.setup.limits[&counter.name].quota.algorithm,
                Algorithm::Billing | Algorithm::Slots
            ) {
                self.fail(Rule::Refusals, format!("{} never expires", String::from_utf8_lossy(name)));
            }
        }
    }

    pub fn snapshot(&self) -> Store {
        self.store.clone()
    }

    /// Redis has come back with the data of a snapshot.
    pub fn rolled_back(&mut self, snapshot: Store) {
        self.store = snapshot;
        self.last_override_change = 0;
        let counters = self.instances.iter().flat_map(|instance| instance.counters.keys());
        self.damaged.extend(counters);
        self.lifts_lost();
        self.data_lost(false);
    }

    pub fn evicted(&mut self, name: &[u8]) {
        let key = StoredKey::parse(name);
        self.trace(format_args!("Redis evicts {key:?}"));
        self.store.remove(key);
        if let StoredKey::Counter(counter) = key {
            self.damaged.insert(counter);
        }
        if name.ends_with(b"}:lifts") {
            self.lifts_lost();
        }
        self.store.ids.remove(name);
        self.receipt_evicted(name);
        self.data_lost(true);
    }

    fn refused(&mut self, id: InstanceId, error: &str) -> Received {
        self.record(id, "is refused with", &error.split(' ').next());
        // Redis 6.2 reports an error inside a script as a plain ERR, with the real code in the text.
        let codes = [
            ("NOSCRIPT", Path::NoScript),
            ("OOM", Path::FullRedis),
            ("LOADING", Path::Loading),
            ("TRYAGAIN", Path::TryAgain),
            ("is void", Path::VoidCallArrives),
        ];
        match codes.into_iter().find(|(code, _)| error.contains(code)) {
            Some((_, path)) => self.reach(path),
            None => panic!("Redis refused a command: {error}"),
        }
        Received::Nothing
    }

    fn deleted(&mut self, key: StoredKey) {
        if let StoredKey::Counter(counter) = key {
            self.block_lifted(counter, self.store.blocked_until(counter));
            self.counter_deleted(counter);
        }
        self.store.remove(key);
    }

    fn script_ran(&mut self, id: InstanceId, command: &Command, reply: &[u8]) -> Received {
        let mut rows = Rows::new(reply);
        let mut answers = Vec::new();
        let mut events = Vec::new();
        let mut callers = None;
        let mut counted = Vec::new();
        for request in &command.requests {
            let rows = rows.read(request);
            match request.parts[0].key {
                StoredKey::Counter(_) => {
                    answers.push(self.request_ran(id, command, request, &rows, &mut counted))
                }
                StoredKey::Tenant(..) => {
                    self.store.restate_tenant(&request.parts[0], id, self.now());
                    answers.push(Vec::new());
                }
                key => {
                    callers = callers.or((key == StoredKey::Callers).then_some(rows[0][0].1.used));
                    answers.push(Vec::new());
                }
            }
            events.push(self.events);
        }
        if let Some(number) = command.receipt {
            self.receipt_ran(id, number, &answers, counted);
        }
        Received::Answers { events, answers, callers }
    }

    /// Runs the equal requests one by one on the model, and returns the answers to all their parts. It adds
    /// to `counted` what a receipt stands for.
    fn request_ran(
        &mut self,
        id: InstanceId,
        command: &Command,
        request: &Request,
        rows: &[Vec<(usize, Row)>],
        counted: &mut Vec<(Counter, usize, i64)>,
    ) -> Vec<Answer> {
        let mut all = Vec::new();
        for index in 0..request.count {
            let blocked_until =
                request.parts[0].counter().map_or(0, |counter| self.store.blocked_until(counter));
            let answers = self.store.run(request, id, self.now());
            for ((answer, part), rows) in answers.iter().zip(&request.parts).zip(rows) {
                self.record(id, "gets from Redis", answer);
                let (last, row) =
                    rows.iter().find(|(last, _)| *last >= index).expect("a row for each request");
                if row.admitted != answer.row.admitted || *last == index && *row != answer.row {
                    self.fail(
                        rule_broken_by(row, answer),
                        format!("Redis said {row:?}, and the model {answer:?}"),
                    );
                }
                self.block_changed(id, answer, blocked_until);
                if let Some(owner) = self.counts_for(id, request)
                    && let Some((window, units)) = self.units_counted(owner, part, answer, command.sent_at)
                    && answer.quota.is_billing()
                    && request.once.is_none()
                {
                    counted.push((answer.counter, window, units));
                }
                self.check_slot_grant(id, answer);
                self.note_for_thresholds(id, answer);
                self.cover(answer);
            }
            all.extend(answers);
        }
        all
    }

    fn answers_delivered(
        &mut self,
        id: InstanceId,
        command: &Command,
        request: &Request,
        ran: u64,
        answers: &[Answer],
    ) {
        for (index, answer) in answers.iter().enumerate() {
            let reply = Reply {
                answer: *answer,
                event: self.record(id, "hears of", &(answer.counter, answer.operation)),
                sent_at: command.sent_at,
                delivered_at: self.now(),
                unclaimed: if answer.row.admitted { answer.cost } else { 0 },
                is_claimed: false,
            };
            let is_last = index + request.parts.len() >= answers.len();
            if self.confirms(id, request) {
                self.units_confirmed(
                    id,
                    &request.parts[index % request.parts.len()],
                    answer,
                    command.sent_at,
                );
            }
            if answer.has_changed && answer.operation != Operation::Charge || answer.row.admitted {
                self.instances[id].loss_watch.written_at.get_or_insert(reply.delivered_at);
            }
            self.local_policy_hears(id, answer, command.sent_at, is_last);
            self.block_delivered(id, answer, ran);
            self.instances[id].replies.push(reply);
        }
    }

    /// An instance takes only the billing periods' answers from a receipt.
    fn resolution_delivered(&mut self, id: InstanceId, resolve: &Command, has_rows: bool) {
        let number = String::from_utf8_lossy(&resolve.words[4]).parse().expect("the number of a receipt");
        self.record(id, "resolves", &(number, has_rows));
        let Some((command, answers)) = self.resolved(id, number, has_rows) else { return };
        for (request, answers) in command.requests.iter().zip(answers) {
            for (part, answer) in
                request.parts.iter().cycle().zip(&answers).filter(|(part, _)| part.quota.is_billing())
            {
                if self.confirms(id, request) {
                    self.units_confirmed(id, part, answer, command.sent_at);
                }
                self.local_policy_resolves(id, answer, command.sent_at);
            }
        }
    }

    fn cover(&mut self, answer: &Answer) {
        if answer.counter.name == Name::Shadow {
            return self.reach(Path::Shadow);
        }
        if answer.operation == Operation::Restore && answer.has_changed {
            return self.reach(Path::CountRestored);
        }
        if answer.quota == answer.quota.uncapped() {
            self.reach(Path::Uncapped);
        }
        if answer.credits_taken != 0 {
            self.reach(if answer.credits_taken > 0 { Path::SpendsCredits } else { Path::RefundsCredits });
        }
        if answer.row.admitted && answer.quota.is_billing() && answer.row.used > answer.quota.limit {
            self.reach(Path::SpendsOverage);
        }
        if answer.operation != Operation::Charge || answer.fits || answer.row.blocked > 0 {
            return;
        }
        self.reach(match answer.quota.algorithm {
            _ if answer.tenant.is_some() && answer.row.retry == Some(0) => Path::FairShareDenies,
            Algorithm::SlidingWindow => Path::SlidingWindowDenies,
            Algorithm::SlidingLog => Path::SlidingLogDenies,
            Algorithm::SlidingCounter => Path::SlidingCounterDenies,
            Algorithm::FixedWindow => Path::FixedWindowDenies,
            Algorithm::TokenBucket => Path::TokenBucketDenies,
            Algorithm::LeakyBucket => Path::LeakyBucketDenies,
            Algorithm::Billing => Path::BillingPeriodDenies,
            Algorithm::Slots => Path::SlotsDeny,
        });
    }
}

/// The rule that a `row` breaks by differing from the model's `answer`.
fn rule_broken_by(row: &Row, answer: &Answer) -> Rule {
    match answer.quota.algorithm {
        _ if row.blocked != answer.row.blocked => Rule::Blocks,
        _ if answer.row.admitted && !row.admitted => Rule::Refusals,
        Algorithm::Slots => Rule::Slots,
        Algorithm::Billing if row.admitted == answer.row.admitted => Rule::Invoice,
        _ if row.admitted || row.used < answer.row.used => Rule::Admissions,
        _ => Rule::Refusals,
    }
}
