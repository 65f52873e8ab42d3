//! Carries out one seed's schedule.

use std::{collections::HashMap, time::Duration};

use fastrand::Rng;
use futures_util::{FutureExt, future::join_all};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tower_weir::{Allowed, Charge, Denied, Limiter, ManualClock, Quota, Usage, internal};
use weir_tests::{Fault, Redis, Relay, ms, patient, until};

use super::{
    INSTANCES,
    judge::{Judge, Verdict},
    ledger::Fate,
    schedule::{BLOCK, KEYS, Kind, LEASED, Limits, PLANS, Step},
};

const STEPS: usize = 300;
/// Noon on 15 January 2026, so that no day and no month ends within a run.
const START: Duration = Duration::from_secs(1_768_478_400);

struct Fleet {
    redis: Redis,
    clock: ManualClock,
    limits: Limits,
    instances: Vec<Instance>,
    operator: Limiter,
    judges: HashMap<(Kind, usize), Judge>,
    open: Vec<Open>,
    metrics: PrometheusHandle,
    losses: u64,
    /// What happened, and to which key.
    log: Vec<(Option<usize>, String)>,
    /// The counter that was judged last.
    judged: (Kind, usize),
}

struct Instance {
    limiter: Limiter,
    relay: Relay,
    fault: Fault,
}

/// A month's reservation that has not been settled.
struct Open {
    at: usize,
    key: usize,
    cost: u64,
    allowed: Allowed,
    fate: Fate,
    resets: u32,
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
        let counters =
            (0..KEYS).flat_map(|key| [Kind::Month, Kind::Rate, Kind::Leased].map(|kind| (kind, key)));
        Self {
            instances: (0..INSTANCES).map(instance).collect(),
            operator: redis.limiter_at(&clock),
            judges: counters.map(|(kind, key)| ((kind, key), Judge::new(kind, &limits))).collect(),
            open: Vec::new(),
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
                        (false, allowed.store_error().is_some(), allowed.usages().map(Usage::used).sum())
                    }
                    Err(denied) => (true, !denied.is_in_doubt(), 0),
                });
                for (at, told) in told {
                    self.told(at, key, &[kind], 1, told)?;
                }
            }
            Step::HangUp { at, key, kinds, cost } => match self.ask(at, key, &kinds, cost).now_or_never() {
                Some(told) => self.told(at, key, &kinds, cost, told)?,
                None => judged(&kinds).for_each(|kind| self.judge(kind, key).may_have_charged(at, cost, now)),
            },
            Step::Settle { .. } if self.open.is_empty() => {}
            Step::Settle { which, cost } => {
                let open = self.open.swap_remove(which % self.open.len());
                self.log.push((
                    Some(open.key),
                    format!("  of {} at {}, which was {:?}", open.cost, open.at, open.fate),
                ));
                open.allowed.reservation("month").settle(cost);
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
            Step::Override { key, quota } => {
                let (limit, id) = self.limits.of(Kind::Month, key);
                match quota {
                    Some(quota) => {
                        self.operator.set_override(&limit, &id, Quota::per_month(quota), None).await.unwrap()
                    }
                    None => _ = self.operator.clear_override(&limit, &id).await.unwrap(),
                }
                self.judge(Kind::Month, key).forgive_above(PLANS[0]);
            }
            Step::Plan { key, quota } => self.limits.plans[key] = quota,
            Step::Fault { at, fault } => {
                self.instances[at].fault = fault;
                self.instances[at].relay.set(fault);
                self.leases_are_in_doubt(at);
            }
            Step::Heal { at } => self.heal(at).await?,
            Step::Restart { at } => {
                if self.instances[at].fault == Fault::None {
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

    async fn ask(&self, at: usize, key: usize, kinds: &[Kind], cost: u64) -> Result<Allowed, Denied> {
        let charges = kinds.iter().map(|kind| self.limits.of(*kind, key));
        self.instances[at]
            .limiter
            .check_all(charges.map(|(limit, key)| Charge::new(&limit, &key).cost(cost)))
            .await
    }

    fn told(
        &mut self,
        at: usize,
        key: usize,
        kinds: &[Kind],
        cost: u64,
        told: Result<Allowed, Denied>,
    ) -> Verdict {
        let (now, usages) = (
            self.clock.now(),
            told.as_ref().map_or_else(
                |denied| Vec::from_iter(denied.usages().cloned()),
                |allowed| Vec::from_iter(allowed.usages().cloned()),
            ),
        );
        let error = told.as_ref().ok().and_then(Allowed::store_error);
        let in_doubt = told.as_ref().map_or_else(Denied::is_in_doubt, Allowed::is_in_doubt);
        let shown = Vec::from_iter(usages.iter().map(|usage| {
            format!(
                "{} {:?} {}/{} {:?}",
                usage.limit().name(),
                usage.decided_by(),
                usage.used(),
                usage.limit().quota().burst(),
                usage.blocked_for()
            )
        }));
        self.log.push((
            Some(key),
            format!(
                "  at {at}: {} {shown:?} in doubt: {in_doubt}",
                if told.is_ok() { "admitted" } else { "denied" }
            ),
        ));

        let instance = &self.instances[at];
        if error.is_some()
            && matches!(instance.fault, Fault::Down | Fault::Cut | Fault::Freeze)
            && instance.limiter.health().is_ok()
        {
            return Err("rule 5: Redis did not count a request, and health is ok".to_owned());
        }
        if told.as_ref().is_err_and(|denied| denied.store_error().is_some()) {
            return Err("rule 2: a request was refused as unavailable".to_owned());
        }
        for kind in judged(kinds) {
            let usage =
                usages.iter().find(|usage| usage.limit().name().eq_ignore_ascii_case(&format!("{kind:?}")));
            let judge = self.judge(kind, key);
            match (&told, usage) {
                (Ok(_), None) => return Err("rule 1: a request passed without being counted".to_owned()),
                (Ok(allowed), Some(usage)) => {
                    let (fate, resets) = (judge.admitted(at, usage, in_doubt, now)?, judge.resets);
                    if in_doubt {
                        judge.may_have_blocked(at, now);
                    }
                    self.open.extend((kind == Kind::Month).then(|| Open {
                        at,
                        key,
                        cost,
                        allowed: allowed.clone(),
                        fate,
                        resets,
                    }));
                }
                (Err(_), usage) => {
                    usage.map_or(Ok(()), |usage| judge.denied(at, usage, now))?;
                    if in_doubt {
                        judge.may_have_charged(at, cost, now);
                    }
                }
            }
        }
        Ok(())
    }

    fn judge(&mut self, kind: Kind, key: usize) -> &mut Judge {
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
        self.judges.values_mut().for_each(|judge| judge.flushed(at, self.clock.now()));
        Ok(())
    }

    async fn finish(&mut self) -> Verdict {
        for at in 0..INSTANCES {
            self.heal(at).await?;
        }
        // This reader has no overrides, which would hide usage above the quota.
        let reader =
            patient().clock(self.clock.clone()).without_live_overrides().redis(self.redis.url()).unwrap();
        for (kind, key) in (0..KEYS).flat_map(|key| [(Kind::Month, key), (Kind::Leased, key)]) {
            let (limit, id) = self.limits.of(kind, key);
            let used = reader.peek(&limit, &id).await.unwrap().used();
            self.judge(kind, key).final_count(used)?;
        }
        Ok(())
    }
}

fn judged(kinds: &[Kind]) -> impl Iterator<Item = Kind> {
    kinds.iter().copied().filter(|kind| *kind != Kind::Slots)
}
