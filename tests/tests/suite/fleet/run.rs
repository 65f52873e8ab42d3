//! Carries out one seed's schedule.

use std::{collections::HashMap, time::Duration};

use fastrand::Rng;
use futures_util::{FutureExt, future::join_all};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tower_weir::{Charge, Limiter, ManualClock, Quota, Reservation, internal};
use weir_tests::{Fault, Redis, Relay, ms, until};

use super::{
    INSTANCES,
    flights::Flights,
    judge::{Judge, Verdict, total},
    ledger::Fate,
    requests::judged,
    schedule::{BLOCK, KEYS, Kind, LEASED, Limits, PAID, Step},
};

const STEPS: usize = 300;
/// Noon on 15 January 2026, so that no day and no month ends within a run.
const START: Duration = Duration::from_secs(1_768_478_400);

pub struct Fleet {
    pub redis: Redis,
    pub clock: ManualClock,
    pub limits: Limits,
    pub instances: Vec<Instance>,
    pub operator: Limiter,
    pub judges: HashMap<(Kind, usize), Judge>,
    pub open: Vec<Open>,
    pub flights: [Flights; KEYS],
    /// Whether no instance owed Redis anything as the step began.
    pub is_calm: bool,
    pub metrics: PrometheusHandle,
    pub losses: u64,
    /// What happened, and to which key.
    pub log: Vec<(Option<usize>, String)>,
    /// The counter that was judged last.
    pub judged: (Kind, usize),
}

pub struct Instance {
    pub limiter: Limiter,
    pub relay: Relay,
    pub fault: Fault,
}

/// A month's reservation that has not been settled.
pub struct Open {
    pub at: usize,
    pub key: usize,
    pub cost: u64,
    pub reservation: Reservation,
    pub fate: Fate,
    pub resets: u32,
}

/// Fails with the rule that was broken, and the latest steps that bear on it.
pub async fn seed(seed: u64) -> Verdict {
    let (rng, recorder) = (&mut Rng::with_seed(seed), PrometheusBuilder::new().build_recorder());
    let _guard = metrics::set_default_local_recorder(&recorder);
    let mut fleet = Fleet::start(Limits::pick(rng), recorder.handle());
    let result = async {
        for _ in 0..STEPS {
            fleet.take(Step::pick(rng)).await?;
        }
        fleet.finish().await
    };
    result.await.map_err(|broken| {
        let (kind, key) = fleet.judged;
        let steps = Vec::from_iter(
            fleet.log.iter().filter(|(its, _)| its.is_none_or(|its| its == key)).map(|(_, text)| &**text),
        );
        format!(
            "{broken}, for key {key} under {kind:?}, after\n  {}",
            steps[steps.len().saturating_sub(25)..].join("\n  ")
        )
    })
}

/// The defaults, but for a clock that moves only when it is told to, and a deadline that keeps a run short.
fn limiter(relay: &Relay, clock: &ManualClock) -> Limiter {
    Limiter::builder().timeout(ms(100)).clock(clock.clone()).redis(relay.url()).unwrap()
}

impl Fleet {
    fn start(limits: Limits, metrics: PrometheusHandle) -> Self {
        let (redis, clock) = (Redis::durable(), ManualClock::new(START));
        let instance = |_| {
            let relay = Relay::start(redis.port, Fault::None);
            Instance { limiter: limiter(&relay, &clock), relay, fault: Fault::None }
        };
        let counters = (0..KEYS)
            .flat_map(|key| [Kind::Month, Kind::Rate, Kind::Leased, Kind::Paid].map(|kind| (kind, key)));
        Self {
            instances: (0..INSTANCES).map(instance).collect(),
            operator: redis.limiter_at(&clock),
            judges: counters.map(|(kind, key)| ((kind, key), Judge::new(kind, &limits))).collect(),
            open: Vec::new(),
            flights: Default::default(),
            is_calm: true,
            losses: 0,
            log: Vec::new(),
            judged: (Kind::Month, 0),
            redis,
            clock,
            limits,
            metrics,
        }
    }

    async fn take(&mut self, step: Step) -> Verdict {
        // An instance may repeat a denial for this long.
        self.clock.advance(ms(100));
        let now = self.clock.now();
        self.log.push((step.key(), format!("{step:?}")));
        self.is_calm = self.instances.iter().all(|instance| instance.limiter.health().owed() == 0);
        if self.is_calm {
            self.flights.iter_mut().for_each(Flights::calmed);
        }
        match step {
            Step::Request { at, key, kinds, cost } => {
                let told = self.ask(at, key, &kinds, cost).await;
                self.told(at, key, &kinds, cost, told)?;
            }
            Step::Burst { key, kind, requests } => {
                let ask = async |n| (n % INSTANCES, self.ask(n % INSTANCES, key, &[kind], 1).await);
                let mut told = join_all((0..requests).map(ask)).await;
                // This is an order in which they can have been decided.
                told.sort_by_key(|(_, told)| match told {
                    Ok(allowed) => {
                        (false, allowed.store_error().is_some(), allowed.usages().map(total).sum())
                    }
                    Err(denied) => (true, !denied.is_in_doubt(), 0),
                });
                for (at, told) in told {
                    self.told(at, key, &[kind], 1, told)?;
                }
            }
            Step::HangUp { at, key, kinds, cost } => match self.ask(at, key, &kinds, cost).now_or_never() {
                Some(told) => self.told(at, key, &kinds, cost, told)?,
                None => {
                    judged(&kinds).for_each(|kind| self.judge(kind, key).may_have_charged(at, cost, now));
                    if kinds.contains(&Kind::Slots) {
                        self.flights[key].may_have_asked();
                    }
                }
            },
            Step::End { key, which } => self.flights[key].end_one(which),
            Step::Wait { at, key } => self.wait_for_all_slots(at, key).await?,
            Step::Settle { .. } | Step::Extend { .. } if self.open.is_empty() => {}
            Step::Extend { which, cost } => self.extend(which % self.open.len(), cost).await?,
            Step::OldRelease { key, cost } => self.record_in_format_1(key, cost),
            Step::Settle { which, cost } => {
                let open = self.open.swap_remove(which % self.open.len());
                self.log.push((
                    Some(open.key),
                    format!("  of {} at {}, which was {:?}", open.cost, open.at, open.fate),
                ));
                open.reservation.settle(cost);
                let (judge, units) = (self.judge(Kind::Month, open.key), cost as i64 - open.cost as i64);
                // A refund of what may not be there may come to nothing.
                let is_sure = units > 0
                    || open.fate != Fate::InDoubt && open.resets == judge.resets && !judge.has_doubts();
                judge.add(open.at, units, if is_sure { Fate::Owed(open.at) } else { Fate::InDoubt });
            }
            Step::Record { at, key, cost } => {
                let (limit, id) = self.limits.of(Kind::Month, key);
                let recorded = self.instances[at].limiter.record([Charge::new(&limit, &id).cost(cost)]).await;
                self.judge(Kind::Month, key).add(
                    at,
                    cost as i64,
                    if recorded.is_ok() { Fate::InRedis } else { Fate::Owed(at) },
                );
            }
            Step::Block { at, key, kind } => {
                let ((limit, id), limiter) =
                    (self.limits.of(kind, key), at.map_or(&self.operator, |at| &self.instances[at].limiter));
                let is_in_redis = limiter.block(&limit, &id, BLOCK).await.is_ok();
                self.judge(kind, key).blocked(at, is_in_redis, now + BLOCK);
            }
            Step::BlockByName { kind: Kind::Slots, .. } => {}
            Step::BlockByName { key, kind } => {
                let (limit, id) = self.limits.of(kind, key);
                internal::block_by_name(&self.operator, &limit, &id, BLOCK).await.unwrap();
                self.judge(kind, key).named.block(now + BLOCK);
                self.read_overrides().await;
            }
            Step::Reset { key, kind } => {
                let (limit, id) = self.limits.of(kind, key);
                self.operator.reset(&limit, &id).await.unwrap();
                self.judge(kind, key).reset();
                self.read_overrides().await;
            }
            Step::Unblock { key, kind } => {
                let (limit, id) = self.limits.of(kind, key);
                self.operator.unblock(&limit, &id).await.unwrap();
                self.judge(kind, key).unblock();
                self.read_overrides().await;
            }
            Step::Override { key, quota } => {
                let (limit, id) = self.limits.of(Kind::Month, key);
                match quota {
                    Some(quota) => {
                        self.operator.set_override(&limit, &id, Quota::per_month(quota), None).await.unwrap()
                    }
                    None => _ = self.operator.clear_override(&limit, &id).await.unwrap(),
                }
            }
            Step::Plan { key, quota } => self.limits.plans[key] = quota,
            Step::Fault { at, fault } => {
                self.instances[at].fault = fault;
                self.instances[at].relay.set(fault);
                self.leases_are_in_doubt(at);
            }
            Step::Heal { at } => self.heal(at).await?,
            Step::Restart { at } => {
                let is_cut_off = self.instances[at].fault != Fault::None;
                self.flights.iter_mut().for_each(|flights| flights.stopping(at, is_cut_off));
                if !is_cut_off {
                    self.heal(at).await?;
                }
                self.open.retain(|open| open.at != at);
                self.instances[at].limiter = limiter(&self.instances[at].relay, &self.clock);
                self.judges.values_mut().for_each(|judge| judge.restarted(at));
            }
            Step::RestartRedis => {
                self.redis.restart();
                (0..INSTANCES).for_each(|at| self.leases_are_in_doubt(at));
                until("the operator is back", async || {
                    self.operator.ping().await.is_ok() && self.operator.overrides().await.is_ok()
                })
                .await;
            }
            Step::TimePasses => self.clock.advance(BLOCK / 2),
        }
        self.note_losses();
        Ok(())
    }

    pub fn judge(&mut self, kind: Kind, key: usize) -> &mut Judge {
        self.judged = (kind, key);
        self.judges.get_mut(&(kind, key)).unwrap()
    }

    /// Has the instances that can reach Redis read the live overrides now, as they would within half a second.
    async fn read_overrides(&mut self) {
        for (at, Instance { limiter, fault, .. }) in self.instances.iter().enumerate() {
            if *fault == Fault::None && limiter.overrides().await.is_ok() {
                self.judges.values_mut().for_each(|judge| judge.named.read(at));
            }
        }
    }

    /// A lease may be bought or given back just as the connection fails.
    fn leases_are_in_doubt(&mut self, at: usize) {
        (0..KEYS).for_each(|key| self.judge(Kind::Leased, key).add(at, i64::from(LEASED) / 8, Fate::InDoubt));
    }

    /// An instance that reports a lost settlement is excused what it owes. One that does not is held to rule 3.
    fn note_losses(&mut self) {
        let text = self.metrics.render();
        let losses = text
            .lines()
            .find_map(|line| line.strip_prefix("weir_settlements_lost_total ")?.parse().ok())
            .unwrap();
        if losses == std::mem::replace(&mut self.losses, losses) {
            return;
        }
        for (at, Instance { limiter, .. }) in self.instances.iter().enumerate() {
            if limiter.health().problems().iter().any(|problem| problem.reason() == "settlement_lost") {
                self.log.push((None, format!("  {at} reports a loss")));
                self.judges.values_mut().for_each(|judge| judge.lost(at));
            }
        }
    }

    async fn heal(&mut self, at: usize) -> Verdict {
        self.instances[at].fault = Fault::None;
        let Instance { limiter, relay, .. } = &self.instances[at];
        relay.set(Fault::None);
        until("the instance has caught up", async || {
            limiter.flush().await;
            limiter.ping().await.is_ok() && limiter.health().owed() == 0
        })
        .await;
        self.note_losses();
        self.flights.iter_mut().for_each(|flights| flights.flushed(at));
        self.judges.values_mut().for_each(|judge| judge.flushed(at, self.clock.now()));
        Ok(())
    }

    async fn finish(&mut self) -> Verdict {
        self.flights.iter_mut().for_each(Flights::end_all);
        for at in 0..INSTANCES {
            self.heal(at).await?;
        }
        let reader = self.redis.limiter_at(&self.clock);
        for (kind, key) in
            (0..KEYS).flat_map(|key| [Kind::Month, Kind::Leased, Kind::Paid].map(|kind| (kind, key)))
        {
            let (limit, id) = self.limits.of(kind, key);
            let usage = reader.peek(&limit, &id).await.unwrap();
            self.judge(kind, key).final_count(total(&usage))?;
            if kind == Kind::Paid
                && usage.credits_spent() != total(&usage).saturating_sub(PAID[0]).min(PAID[1])
            {
                return Err(format!(
                    "rule 3: credits paid {} of {} units",
                    usage.credits_spent(),
                    total(&usage)
                ));
            }
        }
        for (key, flights) in self.flights.iter().enumerate() {
            let (limit, id) = self.limits.of(Kind::Slots, key);
            self.judged = (Kind::Slots, key);
            flights.final_count(reader.peek(&limit, &id).await.unwrap().used())?;
            for at in 0..INSTANCES {
                let told = reader.check_all([self.limits.charge(Kind::Slots, key, at, 0)]).await;
                flights.final_count(told.map_or(u64::MAX, |allowed| allowed.usages().map(total).sum()))?;
            }
        }
        Ok(())
    }
}
