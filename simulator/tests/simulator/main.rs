//! A short run of the simulator, and the proofs that it repeats itself and can fail.

mod scenarios;

use weir_simulator::{
    Case, Redis, Rule, run_seeds,
    schedule::{Action, Step},
};

#[test]
fn fifty_seeds_break_no_rule() {
    let failures = run_seeds(0..50, 2).failures;
    assert!(failures.is_empty(), "`tests/simulate SEED --trace` shows each of these: {failures:#?}");
}

#[test]
fn a_seed_fixes_the_whole_run() {
    let digest = run_seeds(50..66, 1).digest;
    assert_eq!(run_seeds(50..66, 3).digest, digest);
    assert_ne!(run_seeds(50..65, 3).digest, digest);
}

#[test]
fn a_key_that_vanishes_fails_the_run_and_the_failure_shrinks_to_a_few_steps() {
    let mut redis = Redis::start();
    let fail = |seed| {
        let mut case = Case::new(seed);
        let middle = case.steps.len() / 2;
        let action = Action::Tamper { key: "rl:v1:{id:0}:plan:bill" };
        case.steps.insert(middle, Step { at: case.steps[middle].at, action });
        let violation = case.run(&mut redis, false).violation?;
        (violation.rule == Rule::Invoice).then_some((violation, case))
    };
    let (violation, case) = (0..20).find_map(fail).unwrap();

    let shrunk = case.shrink(&mut redis, &violation);
    assert_eq!(shrunk.run(&mut redis, false).violation.unwrap().rule, violation.rule);
    assert!(shrunk.to_string().lines().count() <= 8, "{shrunk}");
}
