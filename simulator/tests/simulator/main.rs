//! A short run of the simulator, and the proofs that it repeats itself and can fail.

mod scenarios;

use clap::ValueEnum;
use weir_simulator::{Case, KnownFault, Redis, run_seeds};

#[test]
fn fifty_seeds_break_no_rule() {
    let failures = run_seeds(0..50, None, 2).failures;
    assert!(failures.is_empty(), "`tests/simulate SEED --trace` shows each of these: {failures:#?}");
}

#[test]
fn a_seed_fixes_the_whole_run() {
    let digest = run_seeds(50..66, None, 1).digest;
    assert_eq!(run_seeds(50..66, None, 3).digest, digest);
    assert_ne!(run_seeds(50..65, None, 3).digest, digest);
}

#[test]
fn each_known_fault_still_breaks_its_rule() {
    let mut redis = Redis::start();
    for &fault in KnownFault::value_variants() {
        let (seed, rule) = fault.example();
        let broken =
            Case::new(seed, Some(fault)).run(&mut redis, false).violation.map(|violation| violation.rule);
        let advice =
            "if it is fixed, delete it from the list; if the schedules have changed, find it a new seed";
        assert_eq!(broken, Some(rule), "{fault:?}: {advice}");
        assert!(
            Case::new(seed, None).run(&mut redis, false).violation.is_none(),
            "seed {seed} fails without {fault:?} too"
        );
    }
}

/// Of the first 20,000 seeds, these break a rule although no known fault is let in. Each is either a fault of the limiter or a
/// mistake in the model. Fix its cause, keep its shrunk schedule as a scenario, and then delete it here.
const FAILING_SEEDS: [u64; 12] =
    [3081, 3419, 5432, 5659, 8625, 8629, 14397, 14609, 15073, 15796, 17516, 19001];

#[test]
fn the_list_of_failing_seeds_is_current() {
    let mut redis = Redis::start();
    for seed in FAILING_SEEDS {
        let violation = Case::new(seed, None).run(&mut redis, false).violation;
        assert!(
            violation.is_some(),
            "seed {seed} passes; if the generator has changed, find its schedule again"
        );
    }
}

#[test]
fn a_failure_shrinks_to_a_few_steps() {
    let fault = KnownFault::DroppedRefund;
    let mut redis = Redis::start();
    let case = Case::new(fault.example().0, Some(fault));
    let violation = case.run(&mut redis, false).violation.unwrap();

    let shrunk = case.shrink(&mut redis, &violation);
    assert_eq!(shrunk.run(&mut redis, false).violation.unwrap().rule, violation.rule);
    assert!(shrunk.to_string().lines().count() <= 8, "{shrunk}");
}
