//! Rule 5: what Redis holds of slots, against the requests that are really in flight.

use super::{Checker, InstanceId, Rule};
use crate::{
    coverage::Path,
    model::{Answer, Counter, Name},
    setup::{DEADLINE, TENANTS},
    wire::{Request, StoredKey},
};

/// Slots that a caller holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Permit {
    pub call: u64,
    pub counter: Counter,
    pub tenant: Option<u8>,
    pub cost: u64,
    pub asked_at: u64,
    pub is_granted_by_redis: bool,
}

impl Checker {
    /// The caller has dropped whatever slots this call gave it.
    pub fn released(&mut self, id: InstanceId, call: u64) {
        let now = self.now();
        let instance = &mut self.instances[id];
        if let Some(place) = instance.permits.iter().position(|permit| permit.call == call) {
            instance.slots_changed_at = now;
            let permit = instance.permits.remove(place);
            self.record(id, "releases", &(permit.counter, permit.cost));
        }
    }

    /// The slots that an instance's callers hold of a counter, or of one tenant's part of it.
    pub(super) fn held(&self, id: InstanceId, counter: Counter, tenant: Option<u8>) -> u64 {
        let permits = self.instances[id].permits.iter();
        let matching = permits
            .filter(|permit| permit.counter == counter && (tenant.is_none() || permit.tenant == tenant));
        matching.map(|permit| permit.cost).sum()
    }

    /// A grant must leave room for every request in flight that Redis has granted and still knows of.
    pub(super) fn check_slot_grant(&mut self, id: InstanceId, answer: &Answer) {
        if answer.counter.name != Name::Slots || !answer.row.admitted {
            return;
        }
        let asker = &self.instances[id];
        let mut in_flight = answer.cost;
        let mut has_outlasted_outage = false;
        for holder in self.instances.iter().filter(|holder| !holder.has_ended) {
            for permit in holder.permits.iter().filter(|permit| permit.counter == answer.counter) {
                let outage_ends = holder.troubled_until.filter(|until| *until >= permit.asked_at);
                // An instance that is cut off alone is taken for dead. So is one that an outage kept from renewing its slots,
                // by an instance that has not seen that outage.
                let is_taken_for_dead = holder.singled_out_until >= Some(permit.asked_at)
                    || outage_ends.is_some() && asker.started_at + DEADLINE >= permit.asked_at;
                if permit.is_granted_by_redis && permit.asked_at > self.last_loss && !is_taken_for_dead {
                    in_flight += permit.cost;
                    has_outlasted_outage |=
                        outage_ends.is_some_and(|end| end > permit.asked_at + answer.quota.period);
                }
            }
        }
        if has_outlasted_outage {
            self.reach(Path::SlotsOutlastOutage);
        }
        if in_flight > answer.quota.limit {
            self.fail(Rule::Slots, format!("{in_flight} slots are in use after {answer:?}"));
        }
    }

    /// A dead instance's slots must come free after their timeout, so only an outage lets an instance count expired holdings.
    pub(super) fn check_horizon(&mut self, id: InstanceId, request: &Request) {
        let now = self.now();
        for part in request.parts.iter().filter(|part| part.counter().is_some()) {
            let Some(statement) = part.statements.first() else { continue };
            let is_expired =
                |instance: InstanceId, expires: u64| self.instances[instance].has_ended && expires < now;
            if self
                .store
                .holdings(part.key)
                .iter()
                .any(|one| one.held > 0 && is_expired(one.instance, one.expires))
            {
                self.reach(Path::DeadInstancesSlotsExpire);
            }
            let timeout = self.setup.limits[&Name::Slots].quota.period;
            if statement.horizon + DEADLINE < now && !self.instances[id].is_troubled_since(now - timeout) {
                self.fail(
                    Rule::Refusals,
                    format!("instance {id} counts slots that have expired: {statement:?}"),
                );
            }
        }
    }

    /// While nothing changes, Redis must hold for an instance exactly the slots that its callers hold.
    pub(super) fn check_holdings(&mut self, id: InstanceId) {
        let now = self.now();
        let instance = &self.instances[id];
        let is_asking = self.calls.values().any(|call| call.instance == id && call.asks_for_slots());
        if is_asking
            || instance.slots_changed_at + 2 * DEADLINE > now
            || !instance.must_know_of(self.last_loss, now)
        {
            return;
        }
        let Some(&limit) = self.setup.limits.get(&Name::Slots) else { return };
        let tenants = Vec::from_iter((0..TENANTS).map(Some).filter(|_| limit.is_fair).chain([None]));
        for counter in [0, 1].map(|key| Counter { name: Name::Slots, key }) {
            for &tenant in &tenants {
                let key =
                    tenant.map_or(StoredKey::Counter(counter), |tenant| StoredKey::Tenant(counter, tenant));
                let live =
                    self.store.holdings(key).iter().filter(|one| one.instance == id && one.expires > now);
                let in_redis: u64 = live.map(|holding| holding.held).sum();
                let held = self.held(id, counter, tenant);
                // A snapshot brings back slots that have been freed since, and those stay until their timeout.
                let may_be_restored = in_redis > held && now <= self.last_loss + limit.quota.period;
                if in_redis != held && !may_be_restored {
                    self.fail(
                        Rule::Slots,
                        format!("instance {id} holds {held} slots of {key:?}, and Redis says {in_redis}"),
                    );
                }
            }
        }
    }
}
