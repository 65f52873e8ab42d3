//! One process that uses a real limiter, as a service or as an operator's command. It tells the checker what it asks, and what
//! it is told.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    convert::Infallible,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_weir::{
    Allowed, Clock, Denied, Key, Limit, Limiter, RateLimitLayer, RedisConfig, Report, Threshold, Usage,
};

use crate::{
    checker::{Ask, Checker, InstanceId, Outcome, Payment, Seen},
    coverage::Path,
    limits::{self, Carried},
    model::{Counter, Name},
    schedule::{Charge, Request, Route},
    setup::{BOUNDARY, DAY, Setup},
};

/// What all the processes of a run share.
pub struct World {
    pub setup: Rc<Setup>,
    pub checker: RefCell<Checker>,
    /// The application's database: each key's plan as a multiple of the smallest.
    pub plans: RefCell<BTreeMap<Counter, u64>>,
    /// The calls of the hook for thresholds that the checker has not seen yet, and whether each has succeeded.
    pub hook_calls: Arc<Mutex<Vec<(InstanceId, Threshold, bool)>>>,
}

pub struct Application {
    pub id: InstanceId,
    pub limiter: Limiter,
    world: Rc<World>,
    layer: RateLimitLayer,
    rules_factor: Cell<u64>,
    rules_changed_at: Cell<u64>,
    /// The plan that the last lookup gave each key.
    looked_up: RefCell<BTreeMap<Counter, u64>>,
}

impl World {
    pub fn plan(&self, counter: Counter) -> u64 {
        self.plans.borrow().get(&counter).copied().unwrap_or(1)
    }

    pub fn reach(&self, path: Path) {
        self.checker.borrow_mut().reach(path);
    }
}

impl Application {
    pub fn start(world: Rc<World>, id: InstanceId, is_service: bool) -> Self {
        let setup = &world.setup;
        let redis = RedisConfig::url(format!("redis://instance-{id}:6379"));
        let (hook_calls, count) = (world.hook_calls.clone(), AtomicU32::new(0));
        let fail_at_times = move |event| {
            let succeeds = count.fetch_add(1, Relaxed) % 3 != 1;
            hook_calls.lock().push((id, event, succeeds));
            std::future::ready(if succeeds { Ok(()) } else { Err("the mail server is down") })
        };
        let builder = Limiter::builder();
        let limiter =
            if is_service && setup.notifies { builder.on_threshold(fail_at_times) } else { builder }
                .clock(Clock::simulated(world.checker.borrow().clock(id)))
                .instances(setup.divisor as u32)
                .redis(if setup.is_sharded { redis.sharded() } else { redis })
                .expect("valid settings");
        let layer = RateLimitLayer::new(limiter.clone(), limits::rules(setup, 1)).on_denied(|denied| {
            let mut response = Response::new("");
            response.extensions_mut().insert(denied.clone());
            response
        });
        Self {
            id,
            limiter,
            world,
            layer,
            rules_factor: Cell::new(1),
            rules_changed_at: Cell::new(0),
            looked_up: RefCell::default(),
        }
    }

    /// A counter's limit under its key's plan, and the key.
    pub fn limit(&self, counter: Counter) -> (Limit, Key) {
        (limits::limit(&self.world.setup, counter.name, self.world.plan(counter)), Key::id(counter.key))
    }

    pub fn set_rules(&self, factor: u64) {
        self.rules_factor.set(factor);
        self.rules_changed_at.set(self.world.checker.borrow().now());
        self.world.checker.borrow_mut().rules_changed(self.id, factor);
        self.layer.set_rules(limits::rules(&self.world.setup, factor));
    }

    pub async fn request(&self, request: &Request) {
        if request.charges.len() > 1 {
            self.world.reach(Path::SeveralLimits);
        }
        match request.route {
            Route::Layer { handler_fails, lookup_fails } => {
                self.through_layer(request, handler_fails, lookup_fails).await
            }
            Route::Limiter | Route::UntilReady => self.through_limiter(request).await,
        }
    }

    pub async fn record(&self, counter: Counter, units: u64, age: Option<u64>, refund: Option<u64>) {
        let (limit, key) = self.limit(counter);
        let now = self.world.checker.borrow().now();
        let made_at = age.map(|age| self.world.checker.borrow().clock(self.id).min(now) - age);
        let charge = |units| {
            let charge = tower_weir::Charge::new(&limit, &key).cost(units);
            [made_at.map_or(charge.clone(), |time| charge.made_at(limits::time(time)))]
        };
        self.world.reach(Path::Record);
        self.world.checker.borrow_mut().recorded(self.id, counter, units as i64, made_at);
        // The record is queued at once, and the refund does not wait for its result.
        drop(self.limiter.record(charge(units)));
        if let Some(units) = refund {
            // In an outage, the refund can then still be waiting for Redis when the record has timed out.
            pause(units % 3 * 100).await;
            self.world.reach(Path::Refund);
            self.world.checker.borrow_mut().recorded(self.id, counter, -(units as i64), made_at);
            let _ = self.limiter.refund(charge(units)).await;
        }
    }

    pub async fn peek(&self, counter: Counter) {
        let (limit, key) = self.limit(counter);
        if let Ok(usage) = self.limiter.peek(&limit, &key).await
            && counter.name != Name::PerInstance
        {
            self.world.reach(Path::Peek);
            self.world.checker.borrow_mut().check_reading(self.id, counter, usage.used());
        }
        if self.world.setup.limits[&counter.name].quota.is_billing()
            && let Ok(report) = self.report(counter, 1).await
        {
            self.world.checker.borrow_mut().check_reading(self.id, counter, report.units());
        }
    }

    /// What a key has spent in the window before the boundary, or in the one after it.
    pub async fn report(&self, counter: Counter, window: u64) -> Result<Report, tower_weir::StoreError> {
        let (limit, key) = self.limit(counter);
        let start = BOUNDARY - DAY + window * DAY;
        self.world.reach(Path::Report);
        self.limiter.report(&limit, &key, limits::time(start)..limits::time(start + DAY)).await
    }

    async fn through_limiter(&self, request: &Request) {
        let waits = request.route == Route::UntilReady;
        let ask = |charge: &Charge| Ask {
            max_wait: waits.then_some(DAY),
            ..self.ask(charge, self.world.plan(charge.counter))
        };
        let asks = Vec::from_iter(request.charges.iter().map(ask));
        let charges = Vec::from_iter(request.charges.iter().map(|charge| {
            let (limit, key) = self.limit(charge.counter);
            let plain = tower_weir::Charge::new(&limit, &key).cost(charge.cost);
            charge.tenant.map_or(plain.clone(), |tenant| plain.fair_to(&Key::id(tenant.id), tenant.weight))
        }));
        let call = self.world.checker.borrow_mut().call_started(self.id, &asks);
        let deciding = async {
            if waits {
                self.world.reach(Path::Wait);
                self.limiter.until_all_ready(charges).await
            } else if request.true_cost.is_some() {
                self.world.reach(Path::Reserve);
                self.limiter.reserve_all(charges).await.map(|reservation| reservation.allowed().clone())
            } else {
                self.world.reach(Path::Check);
                self.limiter.check_all(charges).await
            }
        };
        match timeout(Duration::from_millis(request.patience.unwrap_or(DAY)), deciding).await {
            Ok(Ok(allowed)) => _ = self.serve(request, call, &asks, &allowed).await,
            Ok(Err(denied)) => _ = self.world.checker.borrow_mut().call_ended(call, &refusal(&denied)),
            Err(_) => self.world.checker.borrow_mut().call_cancelled(call),
        }
        self.world.checker.borrow_mut().released(self.id, call);
    }

    async fn through_layer(&self, request: &Request, handler_fails: bool, lookup_fails: bool) {
        let setup = &self.world.setup;
        let mut carried = Carried { charges: request.charges[..].into(), plan: None };
        let mut asks = Vec::new();
        for charge in &request.charges {
            let mut ask = self.ask(charge, self.rules_factor.get());
            if charge.counter.name == Name::Plan {
                ask = self.look_up(charge, lookup_fails);
                carried.plan = (!ask.lookup_failed).then(|| self.limit(charge.counter).0.quota());
            }
            asks.push(Ask { max_wait: setup.limits[&charge.counter.name].max_wait, ..ask });
        }
        self.world.reach(Path::ThroughLayer);
        let call = self.world.checker.borrow_mut().call_started(self.id, &asks);

        let is_admitted = Cell::new(false);
        let handler = service_fn(async |inner: http::Request<()>| {
            is_admitted.set(true);
            let allowed = inner.extensions().get().expect("an admission");
            let unsettled = self.serve(request, call, &asks, allowed).await;
            let mut response = Response::new(String::new());
            if handler_fails {
                *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
                for payments in unsettled.iter().filter(|payments| payments[0].counter.name != Name::Slots) {
                    self.world.reach(Path::RefundByStatus);
                    self.world.checker.borrow_mut().settled(self.id, payments, 0);
                }
            }
            Ok::<_, Infallible>(response)
        });
        let responding = self
            .layer
            .layer(handler)
            .oneshot(http::Request::builder().extension(carried).body(()).expect("a request"));
        let hanging_up = async {
            sleep(Duration::from_millis(request.patience.unwrap_or(DAY))).await;
            if is_admitted.get() {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            biased;
            Ok(response) = responding => {
                if !is_admitted.get() {
                    let denied = response.extensions().get().expect("a denial");
                    self.world.checker.borrow_mut().call_ended(call, &refusal(denied));
                }
            }
            () = hanging_up => self.world.checker.borrow_mut().call_cancelled(call),
        }
        self.world.checker.borrow_mut().released(self.id, call);
    }

    /// What the rule's lookup does for a request. If it `fails`, the key keeps the plan that the last one gave.
    fn look_up(&self, charge: &Charge, fails: bool) -> Ask {
        let mut looked_up = self.looked_up.borrow_mut();
        let last = looked_up.get(&charge.counter).copied();
        let quota = self.world.setup.limits[&charge.counter.name].quota;
        // The model has no blocks that stay in one instance's memory, and no credits for usage that waits for its plan.
        if fails && (last.is_some() || quota.block == 0 && quota.credits == 0) {
            self.world.reach(Path::FailedLookup);
            return Ask {
                lookup_failed: true,
                is_guess: last.is_none(),
                ..self.ask(charge, last.unwrap_or(1))
            };
        }
        looked_up.insert(charge.counter, self.world.plan(charge.counter));
        self.ask(charge, self.world.plan(charge.counter))
    }

    fn ask(&self, charge: &Charge, factor: u64) -> Ask {
        let plan = self.world.setup.limits[&charge.counter.name].quota.times(factor);
        Ask {
            charge: *charge,
            plan,
            lookup_failed: false,
            is_guess: false,
            is_extension: false,
            max_wait: None,
        }
    }

    /// Does the work of an admitted request. Returns, for each limit that it has not settled, the payment and its extensions.
    async fn serve(
        &self,
        request: &Request,
        call: u64,
        asks: &[Ask],
        allowed: &Allowed,
    ) -> Vec<Vec<Payment>> {
        let limits = allowed.usages().map(seen).collect();
        let outcome = Outcome::Allowed { limits, is_in_doubt: allowed.is_in_doubt() };
        let started_at = self.world.checker.borrow().call_started_at(call);
        let payments = self.world.checker.borrow_mut().call_ended(call, &outcome);
        let mut unsettled = Vec::from_iter(payments.into_iter().map(|payment| vec![payment]));

        let first = asks[0];
        let place = unsettled.iter().position(|payments| payments[0].counter == first.charge.counter);
        pause(request.duration / 2).await;
        // A waiter follows new rules, and it cannot be seen which rules its last try had.
        let has_known_plan = first.max_wait.is_none() || self.rules_changed_at.get() < started_at;
        if let (Some(units), Some(place), true) = (request.extension, place, has_known_plan) {
            let extension = self.extend(allowed, first, units).await;
            unsettled[place].extend(extension);
        }
        pause(request.duration / 2).await;
        if let (Some(cost), Some(place)) = (request.true_cost, place) {
            self.world.checker.borrow_mut().settled(self.id, &unsettled.remove(place), cost);
            allowed.reservation(first.charge.counter.name.text()).settle(cost);
        }
        unsettled
    }

    async fn extend(&self, allowed: &Allowed, first: Ask, units: u64) -> Vec<Payment> {
        let counter = first.charge.counter;
        if first.is_guess {
            return Vec::new();
        }
        self.world.reach(Path::Extend);
        let ask = Ask {
            charge: Charge { cost: units, ..first.charge },
            is_extension: true,
            max_wait: None,
            ..first
        };
        let call = self.world.checker.borrow_mut().call_started(self.id, &[ask]);
        let outcome = match allowed.reservation(counter.name.text()).extend(units).await {
            Ok(usages) => Outcome::Allowed { limits: usages.iter().map(seen).collect(), is_in_doubt: false },
            Err(denied) => refusal(&denied),
        };
        self.world.checker.borrow_mut().call_ended(call, &outcome)
    }
}

/// Work that takes no time does not let other tasks run.
async fn pause(ms: u64) {
    if ms > 0 {
        sleep(Duration::from_millis(ms)).await;
    }
}

fn refusal(denied: &Denied) -> Outcome {
    match denied.store_error() {
        Some(_) => Outcome::Unavailable,
        None => Outcome::Denied(denied.violated().map(seen).collect()),
    }
}

fn seen(usage: &Usage) -> Seen {
    let ms = |time: Duration| time.as_millis() as u64;
    Seen {
        name: Name::parse(usage.limit().name()).expect("a limit of the simulator's"),
        decided_by: usage.decided_by(),
        remaining: usage.remaining(),
        reset: ms(usage.reset()),
        retry: usage.retry_after().map(ms),
        blocked: usage.blocked_for().map_or(0, ms),
    }
}
