use tower_weir::{Key, Limit, Quota};
use weir_tests::{ALGORITHMS, Redis, ms, patient, quota};

use super::{burst, charge, clock, key};

pub fn odd_keys() -> Vec<Key> {
    let long = "x".repeat(1 << 20);
    let texts = [
        "",
        " ",
        "a",
        "A",
        "a ",
        "a\0",
        "a\r\n",
        "{",
        "}",
        "{}",
        "}a",
        "%7D",
        "a}:b",
        "a:b",
        "a,b",
        "(id:a,id:b)",
        "é",
        "e\u{301}",
        "global",
        "ip:203.0.113.7",
        "203.0.113.7",
        "/users/{id}",
        "*",
    ];
    let texts = texts.into_iter().chain([56, 57, 58, 59, 1 << 19, 1 << 20].map(|length| &long[..length]));
    let mut keys: Vec<Key> =
        texts.flat_map(|text| [Key::id(text), Key::secret(text), Key::route(text)]).collect();
    let tuple = |parts: &[&str]| Key::tuple(parts.iter().map(Key::id));
    keys.extend([&[][..], &["", ""], &["a", "b"], &["b", "a"], &["a,id:b"], &[&long, "a"]].map(tuple));
    keys.extend([
        Key::tuple([tuple(&["a", "b"]), Key::id("c")]),
        tuple(&["a", "b", "c"]),
        Key::global(),
        Key::ip([203, 0, 113, 7]),
    ]);
    assert_eq!(tuple(&["a"]), Key::id("a"), "as in the rules file, where one key is a list of one");
    keys.push(Key::id(Key::id(&long)));
    keys
}

#[tokio::test]
async fn no_identity_shares_a_budget_or_escapes_its_own() {
    let (redis, long) = (Redis::start(), "n".repeat(5000));
    let names = ["", "mail", "search", "b}:mail", "mail:sw86400000", &long, &long[1..]];
    let keys = odd_keys();
    for limiter in redis.both_stores(&clock()) {
        for limit in names.map(|name| Limit::new(name, Quota::per_day(1))) {
            for key in &keys {
                assert_eq!(burst(&limiter, &limit, key, 2).await, 1, "{key}");
            }
        }
    }
    assert_eq!(redis.keys().len(), names.len() * keys.len());
    for stored in redis.keys() {
        assert!(
            stored.len() < 160 && stored.matches(['{', '}']).count() == 2 && !stored.contains("{}"),
            "{stored}"
        );
    }
}

#[tokio::test]
async fn keys_have_the_documented_form_and_hide_secrets() {
    let redis = Redis::start();
    let (limiter, limit) =
        (patient().prefix("shop").redis(redis.url()).unwrap(), Limit::new("api", Quota::per_minute(9)));
    limiter.check(&limit, &Key::ip([203, 0, 113, 7])).await.unwrap();
    let allowed = limiter.check(&limit, &Key::secret("abc")).await.unwrap();
    let mut keys = redis.keys();
    keys.sort();
    // SHA-256 of "abc" starts ba7816bf 8f01cfea 414140de 5dae2223 b00361a3 96177a9c.
    assert_eq!(
        keys,
        ["shop:v1:{ip:203.0.113.7}:api:sw60000", "shop:v1:{s:ungWv48Bz-pBQUDeXa4iI7ADYaOWF3qc}:api:sw60000"]
    );
    assert!(!format!("{allowed:?}").contains("abc"));
}

#[tokio::test]
async fn every_write_sets_an_expiry_that_outlasts_the_state() {
    let redis = Redis::start();
    let limiter = redis.limiter();
    let expiry = |name: &str| {
        let keys: Vec<String> = redis.get(&format!("KEYS *:{name}:*"));
        redis.get::<i64>(&format!("PTTL {}", keys[0]))
    };
    for algorithm in ALGORITHMS {
        let name = algorithm.to_string();
        // 199,999,000 ms and the spare second make a number that some servers print as 2e+8.
        let limit = Limit::new(&name, quota(algorithm, 2, 199_999_000)).block_for(ms(900_000_000)).unwrap();
        let reservation = limiter.reserve(&limit, &key(), 2).await.unwrap();
        let left = expiry(&name);
        let reset = limiter.peek(&limit, &key()).await.unwrap().reset().as_millis() as i64;
        assert!((reset..=2 * 199_999_000 + 1000).contains(&left), "{algorithm}: {left}");
        reservation.settle(5);
        charge(&limiter, &limit, 1).await.unwrap_err();
        assert!((899_000_000..=900_001_000).contains(&expiry(&name)), "{algorithm}");
        let record: i64 = redis.get(&format!("PTTL rl:v1:{{{}}}:block={name}", key()));
        assert!((899_000_000..=900_001_000).contains(&record), "{algorithm}");
    }
    charge(&redis.limiter_at(&clock()), &Limit::new("manual", Quota::per_second(1)), 1).await.unwrap();
    assert!(expiry("manual") > 3_500_000);
    assert_eq!(redis.keys().len(), 2 * ALGORITHMS.len() + 1);
}
