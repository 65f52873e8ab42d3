//! Makes requests, and tells the judges what each caller was told.

use tower_weir::{Allowed, DecidedBy, Denied};
use weir_tests::{Fault, PATIENCE, Released, Terms, ms};

use super::{
    judge::Verdict,
    ledger::Fate,
    run::{Fleet, Open},
    schedule::{Kind, NEW_YEAR, SLOTS},
};
use crate::limiter::DAY;

impl Fleet {
    pub async fn ask(&self, at: usize, key: usize, kinds: &[Kind], cost: u64) -> Result<Allowed, Denied> {
        self.instances[at]
            .limiter
            .check_all(kinds.iter().map(|kind| self.limits.charge(*kind, key, at, cost)))
            .await
    }

    pub fn told(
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
            return Err("rule 6: Redis did not count a request, and health is ok".to_owned());
        }
        if told.as_ref().is_err_and(|denied| denied.store_error().is_some()) {
            return Err("rule 2: a request was refused as unavailable".to_owned());
        }
        if kinds.contains(&Kind::Slots) {
            self.judged = (Kind::Slots, key);
            self.flights[key].told(at, &told, self.is_calm)?;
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
                        reservation: allowed.reservation("month"),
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

    pub async fn extend(&mut self, which: usize, cost: u64) -> Verdict {
        let (&Open { at, key, .. }, now) = (&self.open[which], self.clock.now());
        let told = self.open[which].reservation.extend(cost).await;
        self.log.push((
            Some(key),
            format!("  at {at}: {:?}", told.as_ref().map(|usages| usages[0].decided_by()).ok()),
        ));
        let judge = self.judge(Kind::Month, key);
        match told {
            Ok(usages) => {
                // An extension does not say whether it is in doubt.
                let fate = judge.admitted(at, &usages[0], usages[0].decided_by() == DecidedBy::Local, now)?;
                let open = &mut self.open[which];
                (open.cost, open.fate) =
                    (open.cost + cost, if fate == Fate::InDoubt { fate } else { open.fate });
            }
            Err(denied) => {
                denied.usages().try_for_each(|usage| judge.denied(at, usage, now))?;
                if denied.is_in_doubt() {
                    judge.may_have_charged(at, cost, now);
                }
            }
        }
        Ok(())
    }

    pub fn record_in_format_1(&mut self, key: usize, cost: u64) {
        if self.limits.is_upgrading {
            let (name, now) = (format!("rl:v1:{{id:{key}}}:month:cm"), self.clock.now().as_millis() as u64);
            let edges = [0, 31, 62, 90].map(|days| NEW_YEAR + days * DAY - 31 * DAY);
            Released::Force.run(&self.redis, &name, 1, Terms::Bill(edges), cost, now).unwrap_err();
            self.judge(Kind::Month, key).add(0, cost as i64, Fate::InRedis);
        }
    }

    pub async fn wait_for_all_slots(&mut self, at: usize, key: usize) -> Verdict {
        if !self.flights[key].is_exact()
            || self.instances.iter().any(|instance| instance.fault != Fault::None)
        {
            return Ok(());
        }
        let limiter = self.instances[at].limiter.clone();
        let wait = limiter.until_all_ready([self.limits.charge(Kind::Slots, key, at, SLOTS)]);
        let end = async {
            tokio::time::sleep(ms(5)).await;
            self.flights[key].end_all();
        };
        let (told, ()) = tokio::join!(tokio::time::timeout(PATIENCE, wait), end);
        self.told(at, key, &[Kind::Slots], SLOTS, told.map_err(|_| "rule 5: a waiter never got its turn")?)?;
        // A try that timed out may have left a place in the line, which lasts this long.
        self.clock.advance(ms(300));
        Ok(())
    }
}

pub fn judged(kinds: &[Kind]) -> impl Iterator<Item = Kind> {
    kinds.iter().copied().filter(|kind| *kind != Kind::Slots)
}
