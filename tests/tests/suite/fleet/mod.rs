//! Three instances on one real Redis, each through a relay that can delay, cut and freeze.
//!
//! A seed picks a `schedule` that mixes every feature with faults. `run` carries it out, and tells the `judge` only what
//! each caller was told. The judge holds that to these rules:
//!
//! 1. What Redis decides never passes the limit. In an outage, no instance admits more than it knew to be left.
//! 2. Under the default policy, a client that is within its quota and not blocked is never refused.
//! 3. After the faults and a `flush`, a billing period's count is what was admitted and settled, and credits paid their part.
//! 4. A block that an instance has seen holds there until it ends or is lifted.
//! 5. Redis never grants a slot past the limit or a tenant's share, counting those in flight. Once all are dropped, none is taken, and a waiter goes.
//! 6. Whatever went uncounted is in `health`.
//!
//! `WEIR_FLEET=100..400` runs those seeds in place of the usual ones.

mod flights;
mod judge;
mod ledger;
mod named;
mod requests;
mod run;
mod schedule;

use parking_lot::Mutex;

const INSTANCES: usize = 3;

#[test]
fn a_key_keeps_its_standing_in_a_fleet() {
    let seeds = std::env::var("WEIR_FLEET").unwrap_or("0..24".to_owned());
    let (first, end) = seeds.split_once("..").expect("WEIR_FLEET is a range, such as 7..8");
    let (seeds, failures) =
        (Mutex::new(first.parse().unwrap()..end.parse().unwrap()), Mutex::new(Vec::new()));
    // A run mostly waits for deadlines, so several go side by side.
    std::thread::scope(|threads| {
        for _ in 0..8 {
            threads.spawn(|| {
                while let Some(seed) = { seeds.lock().next() } {
                    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
                    if let Err(failure) = runtime.block_on(run::seed(seed)) {
                        failures.lock().push(format!("seed {seed}: {failure}"));
                    }
                }
            });
        }
    });
    let failures = failures.into_inner();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}
