//! Holds what the callers were told about one counter to the rules. Each instance is judged by what it last heard.

use std::time::Duration;

use tower_weir::{DecidedBy, Usage};

use super::{
    INSTANCES,
    ledger::{Fate, Ledger},
    named::Named,
    schedule::{BLOCK, Kind, LEASED, Limits},
};

pub type Verdict = Result<(), String>;

/// All that the key has had, whatever paid for it.
pub fn total(usage: &Usage) -> u64 {
    usage.used() + usage.credits_spent()
}

fn capacity(usage: &Usage) -> i64 {
    let quota = usage.limit().quota();
    (quota.burst() + quota.credits() + quota.overage()) as i64
}

#[derive(Debug)]
pub struct Judge {
    kind: Kind,
    /// Whether what is admitted in an outage is owed to Redis.
    is_long_window: bool,
    /// Whether a denial starts a block.
    blocks: bool,
    ledger: Ledger,
    views: [View; INSTANCES],
    /// Redis is certain to hold a block until then, and may hold one until then.
    blocked_until: Duration,
    may_be_blocked_until: Duration,
    /// Tells a reservation from before a reset, whose refund has nothing to go back to.
    pub resets: u32,
    pub named: Named,
    has_lost: bool,
    /// Whether each instance has made a charge. Under a fair rate, each is a tenant.
    has_asked: [bool; INSTANCES],
}

/// What one instance knows of the counter.
#[derive(Clone, Debug, Default)]
struct View {
    /// It knows that at least so much is used, and may believe that so much is.
    knows_used: i64,
    may_believe_used: i64,
    /// The cost that Redis has denied it, under a rate.
    denied_cost: Option<u64>,
    blocked_until: Duration,
    may_believe_blocked_until: Duration,
    /// It may have started a block that has not reached Redis.
    may_owe_block: bool,
}

impl Judge {
    pub fn new(kind: Kind, limits: &Limits) -> Self {
        let (is_long_window, blocks) =
            (kind != Kind::Rate || limits.rate_is_fixed, kind == Kind::Rate && limits.rate_blocks);
        let (ledger, views, blocked_until, may_be_blocked_until) = Default::default();
        Self {
            kind,
            is_long_window,
            blocks,
            ledger,
            views,
            blocked_until,
            may_be_blocked_until,
            resets: 0,
            named: Named::default(),
            has_lost: false,
            has_asked: [false; INSTANCES],
        }
    }

    /// Gives the fate of the charge.
    pub fn admitted(
        &mut self,
        at: usize,
        usage: &Usage,
        in_doubt: bool,
        now: Duration,
    ) -> Result<Fate, String> {
        let (cost, limit, view) = (usage.cost() as i64, capacity(usage), &self.views[at]);
        let is_local = usage.decided_by() == DecidedBy::Local;
        if self.named.holds(at, now) || now < view.blocked_until || !is_local && now < self.blocked_until {
            return Err("rule 4: a blocked key was admitted".to_owned());
        }
        let was_denied = view.denied_cost.is_some_and(|denied| usage.cost() >= denied);
        let is_over = match usage.decided_by() {
            DecidedBy::Local => self.kind != Kind::Leased && (view.knows_used + cost > limit || was_denied),
            _ => self.ledger.least() + cost > limit,
        };
        if is_over {
            return Err(format!(
                "rule 1: {cost} more were admitted by {:?}, under a limit of {limit}",
                usage.decided_by()
            ));
        }
        let fate = match (is_local, in_doubt) {
            (false, _) => Fate::InRedis,
            (true, true) => Fate::InDoubt,
            (true, false) if self.is_long_window => Fate::Owed(at),
            (true, false) => Fate::Local,
        };
        self.add(at, cost, fate);
        if usage.decided_by() == DecidedBy::Redis {
            self.heard(at, usage, true);
        }
        Ok(fate)
    }

    /// Takes in this counter's part in a denial, which may have another counter as its cause.
    pub fn denied(&mut self, at: usize, usage: &Usage, now: Duration) -> Verdict {
        let (is_local, view) = (usage.decided_by() == DecidedBy::Local, &self.views[at]);
        if is_local && usage.blocked_for().is_some() && self.named.may_hold(at, now) {
            // It may be a block of the counter's own too, which has just begun.
            self.may_have_blocked(at, now);
            return Ok(());
        }
        let (used, may_be_blocked_until) = match is_local {
            true => (view.may_believe_used, view.may_believe_blocked_until),
            false => (self.ledger.most(), self.may_be_blocked_until),
        };
        // Units that other instances hold in leases count as used.
        let leased = if self.kind == Kind::Leased { i64::from(LEASED) / 2 } else { 0 };
        let is_over = used + leased + usage.cost() as i64 > capacity(usage);
        // Only a tenant that has had some of the pool can be over its share.
        let has_had_some = self.has_asked[at] && usage.is_over_share();
        let is_violated = usage.retry_after() != Some(Duration::ZERO) && !has_had_some;
        let may_be_blocked = now < may_be_blocked_until || is_over && self.blocks;
        if is_violated && !is_over && !may_be_blocked || usage.blocked_for().is_some() && !may_be_blocked {
            return Err(format!(
                "rule 2: {:?} refused a client that has used {used} at most",
                usage.decided_by()
            ));
        }
        if !is_local {
            self.heard(at, usage, false);
        }
        // An older block that an instance shows in an outage may have been lifted since.
        if let Some(left) = usage.blocked_for().filter(|left| !is_local || *left == BLOCK) {
            self.blocked(Some(at), !is_local, now + left);
        }
        Ok(())
    }

    /// Takes in a request that Redis may have charged, or may have answered with a block, and that was not served.
    pub fn may_have_charged(&mut self, at: usize, cost: u64, now: Duration) {
        self.add(at, cost as i64, Fate::InDoubt);
        self.may_have_blocked(at, now);
    }

    pub fn may_have_blocked(&mut self, at: usize, now: Duration) {
        if self.blocks {
            self.allow_block(now + BLOCK);
            self.views[at].may_owe_block = true;
        }
    }

    pub fn add(&mut self, at: usize, units: i64, fate: Fate) {
        self.has_asked[at] = true;
        self.ledger.0.push((units, fate));
        for (instance, view) in self.views.iter_mut().enumerate() {
            view.may_believe_used += units.max(0);
            if units < 0 || instance == at && matches!(fate, Fate::Local | Fate::Owed(_)) {
                view.knows_used += units;
            }
        }
    }

    fn heard(&mut self, at: usize, usage: &Usage, was_admitted: bool) {
        let view = &mut self.views[at];
        if self.is_long_window {
            view.knows_used = total(usage) as i64 - self.ledger.refunds_under_way();
        } else if was_admitted {
            view.knows_used = 0;
        }
        if was_admitted || self.is_long_window {
            view.may_believe_used = self.ledger.most();
        }
        let is_denied = usage.retry_after() != Some(Duration::ZERO)
            && usage.blocked_for().is_none()
            && !usage.is_over_share();
        view.denied_cost = (!self.is_long_window && is_denied).then(|| usage.cost());
        view.may_believe_blocked_until = self.may_be_blocked_until;
    }

    /// A block was made or seen, `at` an instance or by the operator.
    pub fn blocked(&mut self, at: Option<usize>, is_in_redis: bool, until: Duration) {
        self.allow_block(until);
        if is_in_redis {
            self.blocked_until = self.blocked_until.max(until);
        }
        if let Some(at) = at {
            self.views[at].blocked_until = self.views[at].blocked_until.max(until);
            self.views[at].may_owe_block |= !is_in_redis;
        }
    }

    fn allow_block(&mut self, until: Duration) {
        self.may_be_blocked_until = self.may_be_blocked_until.max(until);
        for view in &mut self.views {
            view.may_believe_blocked_until = view.may_believe_blocked_until.max(until);
        }
    }

    pub fn reset(&mut self) {
        self.ledger.reset();
        self.resets += 1;
        self.unblock();
        for view in &mut self.views {
            view.knows_used = -self.ledger.refunds_under_way();
        }
    }

    /// An instance that sees a block lifted also forgets what it had counted under a rate.
    pub fn unblock(&mut self) {
        self.named.lift();
        self.blocked_until = Duration::ZERO;
        if !self.views.iter().any(|view| view.may_owe_block) {
            self.may_be_blocked_until = Duration::ZERO;
        }
        for view in &mut self.views {
            (view.denied_cost, view.blocked_until) = (None, Duration::ZERO);
            if !self.is_long_window {
                view.knows_used = 0;
            }
        }
    }

    pub fn has_doubts(&self) -> bool {
        self.ledger.0.iter().any(|(units, fate)| *units < 0 && *fate == Fate::InDoubt) || self.has_lost
    }

    /// The instance has reported a loss, so whatever it owes may not arrive.
    pub fn lost(&mut self, at: usize) {
        let units = self.ledger.resolve(at, Fate::InDoubt);
        self.views[at].knows_used -= units;
        self.has_lost |= units > 0;
    }

    /// The instance owes Redis nothing any more.
    pub fn flushed(&mut self, at: usize, now: Duration) {
        self.ledger.resolve(at, Fate::InRedis);
        self.blocked_until = self.blocked_until.max(self.views[at].blocked_until);
        // A frozen call may have started its block only now.
        if std::mem::take(&mut self.views[at].may_owe_block) {
            self.allow_block(now + BLOCK);
        }
    }

    pub fn restarted(&mut self, at: usize) {
        self.named.restarted(at);
        self.lost(at);
        let view = &mut self.views[at];
        (view.knows_used, view.denied_cost, view.blocked_until) =
            (-self.ledger.refunds_under_way(), None, Duration::ZERO);
    }

    /// Judges what Redis holds at the end.
    pub fn final_count(&self, used: u64) -> Verdict {
        let (least, most) = (self.ledger.least(), self.ledger.most().max(0));
        match (least..=most).contains(&(used as i64)) {
            true => Ok(()),
            false => Err(format!(
                "rule 3: Redis holds {used}, and from {least} to {most} were admitted and settled"
            )),
        }
    }
}
