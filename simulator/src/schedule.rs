//! What happens in a run, step by step. Each step stands alone, so any of them can be removed to shrink a failure.

use fastrand::Rng;

use crate::{
    model::{Algorithm, Counter, Name, Tenant},
    network::Fault,
    setup::{BOUNDARY, Setup, Storage, TENANTS, one_in, pick},
};

#[derive(Clone, Debug)]
pub struct Step {
    /// When it starts, in milliseconds from the start of the run.
    pub at: u64,
    pub action: Action,
}

/// The numbers named `machine` and `by` are machines. Without one, an operator's command acts, which no network fault reaches.
#[derive(Clone, Debug)]
pub enum Action {
    Request(Request),
    /// Records units that were used `age` ago, and may refund some of them a little later.
    Record {
        machine: usize,
        counter: Counter,
        units: u64,
        age: Option<u64>,
        refund: Option<u64>,
    },
    /// Records units under an id. A billing job of the operator's records them again `repeat_after` that.
    RecordOnce {
        machine: usize,
        counter: Counter,
        units: u64,
        repeat_after: u64,
    },
    Peek {
        machine: usize,
        counter: Counter,
    },
    Block {
        by: Option<usize>,
        counter: Counter,
        time: u64,
    },
    BlockByName {
        counter: Counter,
        time: u64,
    },
    Unblock {
        by: Option<usize>,
        counter: Counter,
    },
    Reset {
        by: Option<usize>,
        counter: Counter,
    },
    /// Without a factor, it is `unlimited`.
    Override {
        counter: Counter,
        factor: Option<u64>,
        time: Option<u64>,
    },
    ClearOverride {
        counter: Counter,
    },
    /// The key's plan becomes this multiple of the smallest.
    ChangePlan {
        counter: Counter,
        factor: u64,
    },
    /// The machine's layer gets rules with this multiple of each quota.
    NewRules {
        machine: usize,
        factor: u64,
    },
    /// Without a machine, the fault hits them all.
    Fault {
        machine: Option<usize>,
        fault: Fault,
        time: u64,
    },
    FillRedis {
        time: u64,
    },
    FlushScripts,
    Snapshot,
    Evict {
        choice: usize,
    },
    RestartRedis {
        data: Data,
        down_for: u64,
    },
    /// The instance finishes its requests, flushes and exits. A new one takes its place at once.
    Stop {
        machine: usize,
        /// How long it waits for Redis, unless that is as long as `flush` does.
        patience: Option<u64>,
    },
    Kill {
        machine: usize,
    },
    /// Deletes a key without telling the checker. No seed picks this; it shows that a run can fail.
    Tamper {
        key: &'static str,
    },
}

/// What Redis comes back with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    All,
    Snapshot,
    Nothing,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub machine: usize,
    pub charges: Vec<Charge>,
    pub route: Route,
    /// The caller hangs up if it has no answer after this long.
    pub patience: Option<u64>,
    /// How long the work takes once it is admitted.
    pub duration: u64,
    /// The first charge is extended by so many units halfway through the work.
    pub extension: Option<u64>,
    /// The first charge is settled at this cost when the work ends.
    pub true_cost: Option<u64>,
}

#[derive(Clone, Copy, Debug, Hash)]
pub struct Charge {
    pub counter: Counter,
    pub cost: u64,
    pub tenant: Option<Tenant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Limiter,
    /// An outbound call, which waits for its turn.
    UntilReady,
    /// If the handler fails, the layer refunds the request.
    Layer {
        handler_fails: bool,
        lookup_fails: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Requests,
    Record,
    Peek,
    Change,
    NetworkFault,
    ServerEvent,
    Stop,
    Kill,
}

const WEIGHTS: [(Kind, usize); 8] = [
    (Kind::Requests, 72),
    (Kind::Record, 4),
    (Kind::Peek, 2),
    (Kind::Change, 10),
    (Kind::NetworkFault, 6),
    (Kind::ServerEvent, 3),
    (Kind::Stop, 1),
    (Kind::Kill, 1),
];

pub fn generate(setup: &Setup, rng: &mut Rng) -> Vec<Step> {
    let mut kinds = Vec::new();
    for (kind, usual_weight) in WEIGHTS {
        // Each seed does some things much more often than usual, so that they also meet each other.
        let is_emphasized = kind != Kind::Requests && one_in(rng, 4);
        kinds.extend(std::iter::repeat_n(kind, if is_emphasized { 4 * usual_weight } else { usual_weight }));
    }
    let mut generator = Generator { setup, rng, kinds, now: 0, steps: Vec::new() };
    let steps = generator.rng.u32(60..140);
    // Some runs have a pause that is long enough for the instances to poll less often.
    let idle_before = one_in(generator.rng, 5).then(|| generator.rng.u32(20..steps));
    for step in 0..steps {
        if idle_before == Some(step) {
            generator.add_idle_time();
        }
        let longest_pause = pick(generator.rng, &[0, 5, 30, 30, 100, 100, 300, 1000]);
        generator.now += generator.rng.u64(..=longest_pause);
        generator.add_steps();
    }
    generator.steps.sort_by_key(|step| step.at);
    generator.steps
}

struct Generator<'a> {
    setup: &'a Setup,
    rng: &'a mut Rng,
    /// Each kind of step, as many times as its weight.
    kinds: Vec<Kind>,
    now: u64,
    steps: Vec<Step>,
}

impl Generator<'_> {
    fn add_steps(&mut self) {
        let machine = self.rng.usize(..self.setup.machines.len());
        let action = match pick(self.rng, &self.kinds) {
            Kind::Requests => return self.add_requests(machine),
            Kind::Record => self.record(machine),
            Kind::Peek => Some(Action::Peek { machine, counter: self.counter() }),
            Kind::Change => self.change(machine),
            Kind::NetworkFault => return self.add_faults(machine),
            Kind::ServerEvent => self.server_event(),
            Kind::Stop => {
                Some(Action::Stop { machine, patience: pick(self.rng, &[None, Some(0), Some(400)]) })
            }
            Kind::Kill => Some(Action::Kill { machine }),
        };
        self.steps.extend(action.map(|action| Step { at: self.now, action }));
    }

    /// Only an operator acts meanwhile.
    fn add_idle_time(&mut self) {
        self.now += self.rng.u64(11_000..17_000);
        let counter = self.counter();
        if self.setup.limits[&counter.name].max_wait.is_none() && counter.name != Name::Partner {
            self.steps.push(Step { at: self.now, action: Action::BlockByName { counter, time: 8000 } });
        }
        self.now += self.rng.u64(..4000);
    }

    /// Adds one request, or a burst of equal ones.
    fn add_requests(&mut self, machine: usize) {
        let request = self.request(machine);
        let is_leased = request.charges[0].counter.name == Name::Leased;
        let copies = if is_leased || one_in(self.rng, 5) { self.rng.u64(2..9) } else { 1 };
        let gap = pick(self.rng, &[0, 0, 7, 40]);
        for copy in 0..copies {
            self.steps.push(Step { at: self.now + copy * gap, action: Action::Request(request.clone()) });
        }
    }

    fn request(&mut self, machine: usize) -> Request {
        let mut charges = vec![self.charge()];
        while one_in(self.rng, 3) {
            let another = self.charge();
            if self.can_join(&charges, &another) {
                charges.push(another);
            }
        }
        let first = charges[0];
        let has = |name| charges.iter().any(|charge| charge.counter.name == name);

        // The layer and `extend` sleep through a leaky bucket's delay, which would hide when the decision was made.
        let has_delay = charges
            .iter()
            .any(|charge| self.setup.limits[&charge.counter.name].quota.algorithm == Algorithm::LeakyBucket);
        let waits = charges.iter().any(|charge| self.setup.limits[&charge.counter.name].max_wait.is_some());
        let route = if has(Name::Partner) {
            Route::UntilReady
        } else if has_delay || waits && charges.len() > 1 || self.rng.bool() {
            Route::Limiter
        } else {
            let handler_fails = one_in(self.rng, 4);
            Route::Layer { handler_fails, lookup_fails: has(Name::Plan) && one_in(self.rng, 8) }
        };

        let can_settle = !matches!(first.counter.name, Name::Slots | Name::Partner);
        let can_extend = can_settle && !has_delay && !matches!(first.counter.name, Name::Hour | Name::Slow);
        let is_brief = self.rng.bool() && !has(Name::Slots);
        let longest = pick(self.rng, &[50, 500, 2000, 6000]);
        Request {
            machine,
            route,
            patience: self.patience(&charges, route),
            duration: if is_brief { 0 } else { self.rng.u64(..longest) },
            extension: (can_extend && one_in(self.rng, 6)).then(|| self.rng.u64(1..5)),
            true_cost: (can_settle && one_in(self.rng, 3)).then(|| self.rng.u64(..first.cost + 5)),
            charges,
        }
    }

    /// The checker cannot see what the local policy decides for a caller that has gone. So a caller hangs up only where such a
    /// decision leaves nothing behind.
    fn patience(&mut self, charges: &[Charge], route: Route) -> Option<u64> {
        if route == Route::UntilReady {
            return Some(self.rng.u64(..3000));
        }
        let leaves_nothing = |charge: &Charge| {
            let quota = self.setup.limits[&charge.counter.name].quota;
            quota.block == 0
                && (charges.len() == 1 || quota.is_billing() || quota.algorithm == Algorithm::Slots)
        };
        let can_hang_up = charges.iter().all(leaves_nothing) || self.is_calm();
        let longest = pick(self.rng, &[0, 10, 300]);
        (can_hang_up && one_in(self.rng, 10)).then(|| self.rng.u64(..=longest))
    }

    fn is_calm(&self) -> bool {
        !self.setup.has_network_faults
    }

    /// Whether the checker can tell when each charge of such a request is decided.
    fn can_join(&self, charges: &[Charge], another: &Charge) -> bool {
        let all = || charges.iter().chain([another]).map(|charge| charge.counter.name);
        let is_new = charges.iter().all(|charge| charge.counter.name != another.counter.name);
        let goes_alone = |name| match name {
            Name::Partner | Name::PerInstance => true,
            Name::Hour | Name::Slow => self.setup.is_sharded,
            _ => false,
        };
        let is_rate = |name: &Name| {
            let quota = self.setup.limits[name].quota;
            !quota.is_long() && quota.algorithm != Algorithm::Slots
        };
        is_new && !all().any(goes_alone) && (!self.setup.is_sharded || all().filter(is_rate).count() <= 1)
    }

    fn charge(&mut self) -> Charge {
        let counter = self.counter();
        let limit = self.setup.limits[&counter.name];
        let unit = if counter.name == Name::Rate { (limit.quota.limit / 10).max(1) } else { 1 };
        let cost = match counter.name {
            _ if one_in(self.rng, 40) => self.rng.u64(1..2 * limit.quota.burst + 2),
            Name::Slots => pick(self.rng, &[1, 1, 1, 2]),
            _ => unit * self.rng.u64(1..4),
        };
        let id = self.rng.u8(..TENANTS);
        Charge {
            counter,
            cost,
            tenant: limit.is_fair.then_some(Tenant { id, weight: 1 + u32::from(id / 2) }),
        }
    }

    fn counter(&mut self) -> Counter {
        let names = Vec::from_iter(self.setup.limits.keys().copied().filter(|name| *name != Name::Shadow));
        let name = pick(self.rng, &names);
        let key = match name {
            Name::Pool | Name::Partner | Name::Leased => 0,
            _ => self.rng.u8(..2),
        };
        Counter { name, key }
    }

    fn record(&mut self, machine: usize) -> Option<Action> {
        let counter = self.counter();
        let is_billing = self.setup.limits[&counter.name].quota.is_billing();
        let may_refund = counter.name == Name::Rate || is_billing;
        let units = self.rng.u64(1..8);
        let refund = (may_refund && one_in(self.rng, 2)).then(|| self.rng.u64(1..=units));
        // Some refunds are for a key that no request has created in Redis.
        let is_new_key = is_billing && refund.is_some() && units % 2 == 1;
        let counter = if is_new_key { Counter { key: 2, ..counter } } else { counter };
        if is_billing && refund.is_none() && one_in(self.rng, 3) {
            return Some(Action::RecordOnce { machine, counter, units, repeat_after: self.rng.u64(..3000) });
        }
        let age = (is_billing && (refund.is_some() || self.rng.bool())).then(|| self.rng.u64(..8000));
        matches!(counter.name, Name::Rate | Name::Hour | Name::Slow | Name::Plan | Name::Leased)
            .then_some(Action::Record { machine, counter, units, age, refund })
    }

    /// Something that an operator, a customer's upgrade or a deploy changes.
    fn change(&mut self, machine: usize) -> Option<Action> {
        let setup = self.setup;
        let counter = self.counter();
        let limit = setup.limits[&counter.name];
        let by = self.rng.bool().then_some(machine);
        let time = self.rng.u64(300..8000);
        let is_plan = counter.name == Name::Plan;
        // The model of the local policy splits all pending usage under one plan. The limiter does not do so for a window that has
        // ended, nor for what `unlimited` has admitted.
        let splits_credits = is_plan && setup.has_credits() && !self.is_calm();
        let can_change_quota = !(splits_credits && setup.start < BOUNDARY) && counter.name != Name::Partner;
        let can_lift_cap = is_plan && !splits_credits;
        let can_block = matches!(counter.name, Name::Rate | Name::Hour | Name::Plan | Name::Partner);
        let can_reset = match counter.name {
            Name::Pool | Name::Partner => by.is_none(),
            Name::PerInstance => false,
            _ => true,
        };
        Some(match self.rng.u32(..12) {
            0 | 1 if can_block => Action::Block { by, counter, time },
            2 if limit.max_wait.is_none() && counter.name != Name::Partner => {
                Action::BlockByName { counter, time }
            }
            3 | 4 if can_block => Action::Unblock { by, counter },
            5 if can_reset => Action::Reset { by, counter },
            6 | 7 if can_change_quota => Action::Override {
                counter,
                factor: pick(self.rng, &[Some(1), Some(3), (!can_lift_cap).then_some(2)]),
                time: self.rng.bool().then_some(time),
            },
            8 if can_change_quota => Action::ClearOverride { counter },
            9 | 10 if can_change_quota => Action::ChangePlan { counter, factor: self.rng.u64(1..=2) },
            11 => Action::NewRules { machine, factor: self.rng.u64(1..=2) },
            _ => return None,
        })
    }

    /// Adds one fault of the network, or one that flaps.
    fn add_faults(&mut self, machine: usize) {
        use Fault::*;
        if self.is_calm() {
            return;
        }
        let mut faults = vec![
            Partition,
            PartitionThenReset,
            Freeze,
            SlowReplies,
            Refuse,
            Refuse,
            AcceptThenClose,
            LoseRequests,
            LoseReplies,
            Straggle,
            Loading,
        ];
        faults.extend(self.setup.is_sharded.then_some(TryAgain));
        let fault = pick(self.rng, &faults);
        let machine = (!one_in(self.rng, 3)).then_some(machine);
        let flaps = if one_in(self.rng, 4) { self.rng.u32(2..6) } else { 1 };
        let mut at = self.now;
        for _ in 0..flaps {
            let longest = if flaps > 1 { 400 } else { pick(self.rng, &[50, 600, 2000, 5000]) };
            let time = self.rng.u64(1..longest);
            self.steps.push(Step { at, action: Action::Fault { machine, fault, time } });
            at += time + self.rng.u64(..300);
        }
    }

    fn server_event(&mut self) -> Option<Action> {
        let setup = self.setup;
        let outcomes = match setup.storage {
            Storage::Durable | Storage::Evicting => vec![Data::All],
            Storage::Replaceable => vec![Data::All, Data::Nothing, Data::Snapshot],
            Storage::Snapshots => vec![Data::All, Data::Snapshot, Data::Snapshot, Data::Nothing],
        };
        Some(match self.rng.u32(..8) {
            0 => Action::FlushScripts,
            _ if self.is_calm() => return None,
            1 => Action::FillRedis { time: self.rng.u64(100..3000) },
            2..5 if setup.storage == Storage::Evicting => Action::Evict { choice: self.rng.usize(..) },
            2..5 if outcomes.contains(&Data::Snapshot) => Action::Snapshot,
            2..5 => return None,
            _ => Action::RestartRedis { data: pick(self.rng, &outcomes), down_for: self.rng.u64(1..1500) },
        })
    }
}
