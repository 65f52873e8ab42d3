//! Requests in flight: what each instance holds, and the claims of those that wait.

use super::Tenant;

const MODULUS: u64 = 1 << 48;
const CLOSING: u64 = MODULUS - 1;
const CLAIM_TIMEOUT: u64 = 300;

/// What an instance says of its own slots with each call.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Statement {
    pub holder: u64,
    pub sequence: u64,
    pub released: u64,
    pub min_held: u64,
    pub max_held: u64,
    /// Other holdings count unless they had expired by this time.
    pub horizon: u64,
    /// Set if the request waits.
    pub claimant: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Holding {
    holder: u64,
    sequence: u64,
    released: u64,
    /// The instance that made the holder's statements.
    pub instance: usize,
    pub held: u64,
    pub expires: u64,
}

#[derive(Clone, Copy, Debug)]
struct Claim {
    claimant: u64,
    cost: u64,
    expires: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Slots {
    pub holdings: Vec<Holding>,
    /// The oldest is first.
    claims: Vec<Claim>,
}

impl Slots {
    /// Drops what has expired, and takes in a statement. The holder's own holding is then the last.
    pub fn hear(&mut self, statement: &Statement, instance: usize, now: u64, timeout: u64) {
        let known = self.holdings.iter().find(|holding| holding.holder == statement.holder).copied();
        let horizon = statement.horizon.min(now);
        self.holdings.retain(|holding| holding.holder != statement.holder && holding.expires > horizon);
        self.claims.retain(|claim| claim.expires > now);

        let expires = now + timeout;
        if let Some(newer) = known.filter(|known| known.sequence >= statement.sequence) {
            self.holdings.push(Holding { expires, ..newer });
            return;
        }
        let held = known.map_or(0, |known| {
            // The running total wraps, and falls when slots were given out during an outage.
            let released = (statement.released + MODULUS + MODULUS / 2 - known.released) % MODULUS;
            (known.held + MODULUS / 2).saturating_sub(released)
        });
        self.holdings.push(Holding {
            holder: statement.holder,
            sequence: statement.sequence,
            released: statement.released,
            instance,
            held: held.clamp(statement.min_held, statement.max_held),
            expires,
        });
    }

    pub fn held(&self) -> u64 {
        self.holdings.iter().map(|holding| holding.held).sum()
    }

    /// The slots that the holder of the last statement must leave to others. A holding that has closed gets none.
    pub fn reserved(&self, statement: &Statement) -> u64 {
        if self.is_closed() {
            return MODULUS;
        }
        let ahead = self.claims.iter().take_while(|claim| Some(claim.claimant) != statement.claimant);
        ahead.map(|claim| claim.cost).sum()
    }

    /// Grants slots to the holder of the last statement.
    pub fn grant(&mut self, statement: &Statement, cost: u64) {
        self.claims.retain(|claim| Some(claim.claimant) != statement.claimant);
        if let Some(own) = self.holdings.last_mut() {
            own.held += cost;
        }
    }

    /// Puts a refused waiter in line, or takes it out if this counter `has_room`. Returns whether the line has changed.
    pub fn claim(&mut self, statement: &Statement, now: u64, cost: u64, has_room: bool) -> bool {
        let Some(claimant) = statement.claimant.filter(|_| !self.is_closed()) else { return false };
        let claim = Claim { claimant, cost, expires: now + CLAIM_TIMEOUT };
        match self.claims.iter().position(|known| known.claimant == claimant) {
            Some(place) if has_room => _ = self.claims.remove(place),
            Some(place) => self.claims[place] = claim,
            None if has_room => return false,
            None => self.claims.push(claim),
        }
        true
    }

    fn is_closed(&self) -> bool {
        self.holdings.last().is_some_and(|own| own.sequence == CLOSING)
    }
}

/// Whether a tenant that holds so many slots is within its fair share, while so many are `free`.
pub fn tenant_fits(tenant: Tenant, held: u64, free: u64, cost: u64, limit: u64) -> bool {
    let spare = (free + 1).saturating_sub(cost + limit.isqrt());
    held <= u64::from(tenant.weight) * 6 * spare
}
