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

#[test]
fn a_failure_shrinks_to_a_few_steps() {
    let fault = KnownFault::ResetSlots;
    let mut redis = Redis::start();
    let case = Case::new(fault.example().0, Some(fault));
    let violation = case.run(&mut redis, false).violation.unwrap();

    let shrunk = case.shrink(&mut redis, &violation);
    assert_eq!(shrunk.run(&mut redis, false).violation.unwrap().rule, violation.rule);
    assert!(shrunk.to_string().lines().count() <= 8, "{shrunk}");
}
