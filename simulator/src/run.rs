//! Runs one schedule on one thread, with paused time.
//!
//! Only one thing happens at a time: a step starts, or a packet moves. Then every task runs until it has nothing left to do. So
//! the checker sees the events in the order in which the limiters did.

use std::{
    cell::RefCell, collections::BTreeMap, future::poll_fn, rc::Rc, sync::Arc, task::Poll, time::Duration,
};

use fastrand::Rng;
use futures_util::TryStreamExt;
use tokio::{
    runtime,
    sync::Notify,
    task::{LocalSet, unconstrained},
    time::sleep,
};
use tower_weir::internal;
use tracing_subscriber::{filter::LevelFilter, layer::SubscriberExt};

use crate::{
    application::World,
    checker::{Checker, Violation},
    coverage::Coverage,
    fleet::{Fleet, has_tasks},
    model::Counter,
    network::Network,
    schedule::Step,
    server::{Process, Server},
    setup::{DAY, Setup, Storage},
    telemetry::{Uncounted, UsageLog},
};

/// How often the invariants are checked while no step starts.
const TICK: u64 = 250;
/// After the last fault and the last request, the instances get this long to notice what they must.
const QUIET: u64 = 2100;

/// By then, another instance has taken over from one that died, and has had time to call a failing hook again.
const ANNOUNCED_WITHIN: u64 = 30_000;

pub struct Report {
    pub digest: u64,
    pub coverage: Coverage,
    pub violation: Option<Violation>,
    /// A line for every event, if the run was traced.
    pub trace: Vec<String>,
}

pub fn run(redis: &mut Process, setup: &Setup, steps: &[Step], is_tracing: bool) -> Report {
    let idle = Arc::new(Notify::new());
    let signal = idle.clone();
    let mut builder = runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).on_thread_park(move || signal.notify_waiters());
    let runtime = builder.build().expect("a runtime");

    let uncounted = Uncounted::default();
    let _recording = metrics::set_default_local_recorder(&uncounted);
    let log = UsageLog::default();
    let _logging = tracing::subscriber::set_default(
        tracing_subscriber::registry().with(LevelFilter::WARN).with(log.clone()),
    );

    let simulate = async {
        let setup = Rc::new(setup.clone());
        let network = Network::new(setup.clone(), Rng::with_seed(setup.seed));
        let dialled = Rc::new(Notify::new());
        let signal = dialled.clone();
        tower_weir::simulation::install(setup.seed, network.dial(move || signal.notify_one()));

        let server =
            Server::new(redis, setup.storage != Storage::Snapshots, setup.storage == Storage::Evicting);
        let checker = RefCell::new(Checker::new(setup.clone(), is_tracing));
        let world = Rc::new(World { setup, checker, plans: RefCell::default(), hook_calls: Arc::default() });
        let fleet = Fleet::start(world.clone(), network, server, log);
        Simulation { world: world.clone(), fleet, idle, dialled, uncounted: &uncounted }.run(steps).await;

        let checker = world.checker.borrow();
        Report {
            digest: checker.digest(),
            coverage: checker.coverage.clone(),
            violation: checker.violation.clone(),
            trace: checker.trace.take(),
        }
    };
    LocalSet::new().block_on(&runtime, unconstrained(simulate))
}

struct Simulation<'a> {
    world: Rc<World>,
    fleet: Fleet<'a>,
    /// Rings whenever no task has anything to do.
    idle: Arc<Notify>,
    dialled: Rc<Notify>,
    uncounted: &'a Uncounted,
}

impl Simulation<'_> {
    async fn run(mut self, steps: &[Step]) -> Option<()> {
        let start = self.now();
        for step in steps {
            // Steps of one instant start together, so that their calls share a batch.
            if start + step.at > self.now() {
                self.run_until(start + step.at).await?;
            }
            self.fleet.act(step.action.clone());
        }
        self.run_while(|fleet| fleet.is_serving_requests()).await?;
        let last_fault_ends = self.fleet.troubled_until.iter().flatten().copied().max().unwrap_or(0);
        self.run_until(self.now().max(last_fault_ends) + QUIET).await?;

        if self.world.setup.notifies {
            let deadline = self.now() + ANNOUNCED_WITHIN;
            while self.world.checker.borrow().missing_threshold().is_some() && self.now() < deadline {
                self.run_until(self.now() + TICK).await?;
            }
            self.world.checker.borrow_mut().check_thresholds_are_announced();
        }

        self.fleet.stop_all();
        self.run_while(|fleet| has_tasks(&mut fleet.background)).await?;
        self.world.checker.borrow_mut().check_alarms(self.uncounted);
        self.read_activity().await?;
        self.read_invoices().await
    }

    async fn read_activity(&mut self) -> Option<()> {
        let (world, decisions) = (self.world.clone(), self.uncounted.1.clone());
        self.fleet.on(None, async move |app| {
            let activity = internal::activity(&app.limiter, Duration::from_secs(900), &[]).await;
            let activity = activity.expect("activity is on").expect("the activity");
            world.checker.borrow_mut().check_activity(&activity, &decisions);
        });
        self.run_while(|fleet| has_tasks(&mut fleet.background)).await
    }

    /// Reads the credits that each key has spent. The model knows no later window, so this comes before the time leaps.
    async fn read_credits(&mut self) -> Option<BTreeMap<Counter, u64>> {
        let credits = Rc::new(RefCell::new(BTreeMap::new()));
        let counters = self.billing_counters();
        let found = credits.clone();
        self.fleet.on(None, async move |app| {
            for counter in counters {
                let (limit, key) = app.limit(counter);
                let usage = app.limiter.peek(&limit, &key).await.expect("a reading");
                found.borrow_mut().insert(counter, usage.credits_spent());
            }
        });
        self.run_while(|fleet| has_tasks(&mut fleet.background)).await?;
        Some(credits.take())
    }

    /// Lets two months pass, and then reads every billing period as a billing job would.
    async fn read_invoices(&mut self) -> Option<()> {
        let credits = self.read_credits().await?;
        let later = self.now() + 69 * DAY;
        let world = self.world.clone();
        // Nothing runs meanwhile, so the time can leap.
        self.run_until(self.now() + 2 * TICK).await?;
        tokio::time::advance(Duration::from_millis(later - self.now())).await;
        let expired = self.fleet.server.expire(later);
        world.checker.borrow_mut().expired(expired);
        world.checker.borrow_mut().check_keys_have_expired(&self.fleet.server.keys());

        self.fleet.on(None, async move |app| {
            for (counter, credits_spent) in credits {
                let (limit, key) = app.limit(counter);
                let listed: Vec<_> = app.limiter.keys(&limit).try_collect().await.expect("a list of keys");
                let before = app.report(counter, 0).await.expect("a report");
                let after = app.report(counter, 1).await.expect("a report");
                let is_listed = listed.contains(&key);
                world.checker.borrow_mut().check_invoice(counter, [before, after], credits_spent, is_listed);
            }
        });
        self.run_while(|fleet| has_tasks(&mut fleet.background)).await
    }

    fn billing_counters(&self) -> Vec<Counter> {
        let limits = self.world.setup.limits.iter().filter(|(_, limit)| limit.quota.is_billing());
        limits.flat_map(|(&name, _)| (0..3).map(move |key| Counter { name, key })).collect()
    }

    async fn run_while(&mut self, is_busy: impl Fn(&mut Fleet<'_>) -> bool) -> Option<()> {
        let start = self.now();
        while is_busy(&mut self.fleet) {
            assert!(self.now() < start + 60_000, "a call has not ended after a minute");
            self.run_until(self.now() + TICK).await?;
        }
        Some(())
    }

    /// Returns `None` as soon as a rule is broken.
    async fn run_until(&mut self, time: u64) -> Option<()> {
        let mut next_check = self.now();
        let mut last_served = None;
        loop {
            self.idle.notified().await;
            for (instance, event, has_succeeded) in std::mem::take(&mut *self.world.hook_calls.lock()) {
                self.world.checker.borrow_mut().threshold_announced(instance, &event, has_succeeded);
            }
            if let Some(instance) = last_served {
                let mut checker = self.world.checker.borrow_mut();
                checker.check_loss_reports(instance, self.uncounted);
                checker.logged_meanwhile(instance, &self.fleet.log.take());
            }
            let _ = poll_fn(|cx| Poll::Ready(self.read(cx))).await;
            last_served = self.fleet.advance_network();
            if last_served.is_some() {
                continue;
            }
            let now = self.now();
            if now >= next_check {
                self.world.checker.borrow_mut().check_invariants();
                next_check = now + TICK;
            }
            if self.world.checker.borrow().violation.is_some() {
                return None;
            }
            if now >= time {
                return Some(());
            }
            let due = self.fleet.network.borrow().next_due().unwrap_or(time).min(time);
            tokio::select! {
                biased;
                () = poll_fn(|cx| self.read(cx)) => {}
                () = self.dialled.notified() => {}
                () = sleep(Duration::from_millis(due - now)) => {}
            }
        }
    }

    fn read(&self, cx: &mut std::task::Context<'_>) -> Poll<()> {
        self.fleet.network.borrow_mut().read(cx, &mut self.world.checker.borrow_mut())
    }

    fn now(&self) -> u64 {
        self.world.checker.borrow().now()
    }
}
