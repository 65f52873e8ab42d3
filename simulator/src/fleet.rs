//! Carries out the steps of a schedule: it starts and ends processes, hands them their work, and starts the faults.

use std::{cell::RefCell, rc::Rc, time::Duration};

use tokio::task::JoinSet;
use tower_weir::internal;

use crate::{
    application::{Application, World},
    checker::InstanceId,
    coverage::Path,
    limits,
    model::{Counter, Store},
    network::{Fault, Network},
    schedule::{Action, Data},
    server::{Server, Snapshot},
    setup::BOUNDARY,
    telemetry::UsageLog,
};

/// A process, with the requests that it is working on.
struct Process {
    application: Rc<Application>,
    tasks: JoinSet<()>,
}

pub struct Fleet<'a> {
    pub world: Rc<World>,
    pub network: Rc<RefCell<Network>>,
    pub server: Server<'a>,
    pub log: UsageLog,
    /// One for each machine.
    processes: Vec<Process>,
    /// The operators' commands, and the processes that are stopping.
    pub background: JoinSet<()>,
    /// For each machine, when its last fault ends.
    pub troubled_until: Vec<Option<u64>>,
    full_until: u64,
    snapshot: (Snapshot, Store),
}

impl<'a> Fleet<'a> {
    pub fn start(world: Rc<World>, network: Network, server: Server<'a>, log: UsageLog) -> Self {
        let machines = world.setup.machines.len();
        let mut fleet = Self {
            world,
            network: Rc::new(RefCell::new(network)),
            server,
            log,
            processes: Vec::new(),
            background: JoinSet::new(),
            troubled_until: vec![None; machines],
            full_until: 0,
            snapshot: (Snapshot::default(), Store::new(BOUNDARY)),
        };
        fleet.processes = Vec::from_iter((0..machines).map(|machine| fleet.new_process(machine)));
        fleet
    }

    pub fn act(&mut self, action: Action) {
        self.world.checker.borrow().trace(format_args!("STEP {action:?}"));
        match action {
            Action::Request(request) => {
                self.on(Some(request.machine), async move |app| app.request(&request).await)
            }
            Action::Record { machine, counter, units, age, refund } => {
                self.on(Some(machine), async move |app| app.record(counter, units, age, refund).await);
            }
            Action::RecordOnce { machine, counter, units, repeat_after } => {
                self.record_once(machine, counter, units, repeat_after);
            }
            Action::Peek { machine, counter } => {
                self.on(Some(machine), async move |app| app.peek(counter).await)
            }
            Action::Block { by, counter, time } => self.block(by, counter, time),
            Action::BlockByName { counter, time } => self.command(Path::BlockByName, async move |app| {
                let (limit, key) = app.limit(counter);
                internal::block_by_name(&app.limiter, &limit, &key, Duration::from_millis(time)).await.is_ok()
            }),
            Action::Unblock { by, counter } => self.unblock(by, counter),
            Action::Reset { by, counter } => self.reset(by, counter),
            Action::Override { counter, factor, time } => {
                let quota = factor.map(|factor| limits::quota(&self.world.setup, counter.name, factor));
                let quota = quota.unwrap_or(tower_weir::Quota::unlimited());
                self.command(Path::Override, async move |app| {
                    let (limit, key) = app.limit(counter);
                    app.limiter
                        .set_override(&limit, &key, quota, time.map(Duration::from_millis))
                        .await
                        .is_ok()
                });
            }
            Action::ClearOverride { counter } => self.command(Path::ClearOverride, async move |app| {
                let (limit, key) = app.limit(counter);
                app.limiter.clear_override(&limit, &key).await.unwrap_or(false)
            }),
            Action::ChangePlan { counter, factor } => {
                self.world.reach(Path::PlanChange);
                self.world.plans.borrow_mut().insert(counter, factor);
            }
            Action::NewRules { machine, factor } => {
                self.world.reach(Path::NewRules);
                self.processes[machine].application.set_rules(factor);
            }
            Action::Fault { machine, fault, time } => self.start_fault(machine, fault, time),
            Action::FillRedis { time } => {
                self.full_until = self.full_until.max(self.now() + time);
                (0..self.processes.len()).for_each(|machine| self.trouble(machine, self.full_until, false));
            }
            Action::Tamper { key } => self.server.delete(key.as_bytes()),
            Action::FlushScripts => self.server.forget_script(),
            Action::Snapshot => {
                self.snapshot = (self.server.snapshot(), self.world.checker.borrow().snapshot())
            }
            Action::Evict { choice } => {
                if let Some(key) = self.server.evict(choice) {
                    self.world.reach(Path::Eviction);
                    self.world.checker.borrow_mut().evicted(&key);
                }
            }
            Action::RestartRedis { data, down_for } => self.restart_redis(data, down_for),
            Action::Stop { machine, patience } => {
                self.world.reach(Path::Stop);
                let process = self.replace(machine);
                self.stop(process, patience);
            }
            Action::Kill { machine } => {
                let process = self.replace(machine);
                self.kill(process);
            }
        }
    }

    /// Moves one packet or connection on, if any is due, and returns the instance that it concerns.
    pub fn advance_network(&mut self) -> Option<InstanceId> {
        self.server.set_full(self.now() < self.full_until);
        self.network.borrow_mut().advance(&mut self.server, &mut self.world.checker.borrow_mut())
    }

    pub fn is_serving_requests(&mut self) -> bool {
        self.processes.iter_mut().any(|process| has_tasks(&mut process.tasks))
    }

    pub fn stop_all(&mut self) {
        for process in std::mem::take(&mut self.processes) {
            self.stop(process, None);
        }
    }

    /// Runs `work` in a machine's process, or else in a new process of an operator's.
    pub fn on(&mut self, machine: Option<usize>, work: impl AsyncFnOnce(&Application) + 'static) {
        if let Some(machine) = machine {
            let Process { application, tasks } = &mut self.processes[machine];
            let application = application.clone();
            tasks.spawn_local(async move { work(&application).await });
            return;
        }
        let application = self.new_application(None);
        let network = self.network.clone();
        let world = self.world.clone();
        self.background.spawn_local(async move {
            work(&application).await;
            let mut checker = world.checker.borrow_mut();
            checker.command_ends(application.limiter.health().owed());
            checker.ended(application.id);
            network.borrow_mut().detach(application.id, &mut checker);
        });
    }

    /// Runs an operator's command, which says whether it has succeeded.
    fn command(&mut self, path: Path, work: impl AsyncFnOnce(&Application) -> bool + 'static) {
        let world = self.world.clone();
        self.on(None, async move |app| {
            if work(app).await {
                world.reach(path);
            }
        });
    }

    fn record_once(&mut self, machine: usize, counter: Counter, units: u64, repeat_after: u64) {
        let own = &self.processes[machine].application;
        let (id, made_at) = self.world.checker.borrow_mut().recorded_once(own.id, counter, units);
        let (limit, key) = own.limit(counter);
        let charge =
            tower_weir::Charge::new(&limit, &key).cost(units).made_at(limits::time(made_at)).once(id);
        drop(own.limiter.record([charge.clone()]));
        self.on(None, async move |app| {
            tokio::time::sleep(Duration::from_millis(repeat_after)).await;
            let _ = app.limiter.record([charge]).await;
        });
    }

    fn block(&mut self, by: Option<usize>, counter: Counter, time: u64) {
        let world = self.world.clone();
        self.on(by, async move |app| {
            let (limit, key) = app.limit(counter);
            let now = world.checker.borrow().now();
            world.reach(Path::Block);
            world.checker.borrow_mut().block_started(app.id, counter, time, now);
            let _ = app.limiter.block(&limit, &key, Duration::from_millis(time)).await;
        });
    }

    fn unblock(&mut self, by: Option<usize>, counter: Counter) {
        let world = self.world.clone();
        self.on(by, async move |app| {
            let (limit, key) = app.limit(counter);
            world.reach(Path::Unblock);
            world.checker.borrow_mut().unblock_called(app.id, counter);
            let _ = app.limiter.unblock(&limit, &key).await;
        });
    }

    fn reset(&mut self, by: Option<usize>, counter: Counter) {
        let world = self.world.clone();
        self.on(by, async move |app| {
            let (limit, key) = app.limit(counter);
            world.reach(Path::Reset);
            world.checker.borrow_mut().reset_called(app.id, counter);
            let _ = app.limiter.reset(&limit, &key).await;
        });
    }

    fn start_fault(&mut self, machine: Option<usize>, fault: Fault, time: u64) {
        let until = self.now() + time;
        let lets_time_through = matches!(fault, Fault::LoseRequests | Fault::LoseReplies | Fault::TryAgain);
        let stops_everyone = machine.is_none() && !lets_time_through;
        for machine in machine.map_or(0..self.processes.len(), |machine| machine..machine + 1) {
            // A fault that replaces another ends the outage of one machine early, so the others are then cut off alone.
            if !stops_everyone && self.troubled_until[machine] > Some(self.now()) {
                (0..self.processes.len())
                    .for_each(|other| self.trouble(other, self.troubled_until[other].unwrap_or(0), false));
            }
            self.trouble(machine, until, stops_everyone);
            self.network.borrow_mut().start_fault(machine, fault, until);
        }
    }

    fn trouble(&mut self, machine: usize, until: u64, stops_everyone: bool) {
        self.troubled_until[machine] = self.troubled_until[machine].max(Some(until));
        self.world.checker.borrow_mut().troubled(machine, until, stops_everyone);
    }

    fn restart_redis(&mut self, data: Data, down_for: u64) {
        self.start_fault(None, Fault::Refuse, down_for);
        self.full_until = 0;
        if data == Data::All {
            self.world.reach(Path::RestartWithAllData);
            return self.server.restart(None);
        }
        if data == Data::Nothing {
            self.snapshot = (Snapshot::default(), Store::new(BOUNDARY));
        }
        self.world.reach(if self.snapshot.0.is_empty() {
            Path::RestartWithNoData
        } else {
            Path::RestartWithSomeData
        });
        self.server.restart(Some(&self.snapshot.0));
        self.world.checker.borrow_mut().rolled_back(self.snapshot.1.clone());
    }

    /// Ends a process as the gateway does: it finishes its requests, flushes, and logs what is left.
    fn stop(&mut self, Process { application, tasks }: Process, patience: Option<u64>) {
        let network = self.network.clone();
        let world = self.world.clone();
        let log = self.log.clone();
        self.background.spawn_local(async move {
            tasks.join_all().await;
            world.checker.borrow_mut().stopping(application.id);
            let exit = async {
                match patience {
                    Some(ms) => _ = application.limiter.flush_for(Duration::from_millis(ms)).await,
                    None => application.limiter.flush().await,
                }
                internal::give_up(&application.limiter).await;
            };
            let lines = log.capture(exit).await;
            let mut checker = world.checker.borrow_mut();
            checker.check_ledgers(application.id, &lines);
            checker.ended(application.id);
            network.borrow_mut().detach(application.id, &mut checker);
        });
    }

    fn kill(&mut self, Process { application, mut tasks }: Process) {
        let mut checker = self.world.checker.borrow_mut();
        if application.limiter.health().owed() == 0 && !has_tasks(&mut tasks) {
            checker.check_ledgers(application.id, &[]);
        }
        checker.killed();
        checker.ended(application.id);
        self.network.borrow_mut().detach(application.id, &mut checker);
    }

    fn replace(&mut self, machine: usize) -> Process {
        let new = self.new_process(machine);
        std::mem::replace(&mut self.processes[machine], new)
    }

    fn new_process(&self, machine: usize) -> Process {
        Process { application: Rc::new(self.new_application(Some(machine))), tasks: JoinSet::new() }
    }

    fn new_application(&self, machine: Option<usize>) -> Application {
        let troubled_until = machine.and_then(|machine| self.troubled_until[machine]);
        let id = self.world.checker.borrow_mut().started(machine, troubled_until);
        self.network.borrow_mut().attach(machine);
        Application::start(self.world.clone(), id, machine.is_some())
    }

    fn now(&self) -> u64 {
        self.world.checker.borrow().now()
    }
}

/// Whether any of the tasks is still running. One that has panicked fails the run.
pub fn has_tasks(tasks: &mut JoinSet<()>) -> bool {
    while let Some(result) = tasks.try_join_next() {
        result.expect("a task has panicked");
    }
    !tasks.is_empty()
}
