//! However a Redis URL is mangled around its password, no error and no warning shows that.
#![no_main]

use tower_weir::config::Config;

const PASSWORD: &str = "s3cretpw";

libfuzzer_sys::fuzz_target!(|text: &str| {
    // The first line goes into the password, before its known end, and the second after the URL.
    let (start, rest) = text.split_once('\n').unwrap_or((text, ""));
    if text.contains("s3c") || text.contains(['$', '\'']) {
        return;
    }
    let urls = [
        format!("redis://user:{start}{PASSWORD}@host:6379{rest}"),
        format!("redis://user:{PASSWORD}{start}@host:6379{rest}"),
        format!("redis://host:6379/0?password={PASSWORD}{rest}"),
        format!("host:6380,password={PASSWORD}{rest}"),
    ];
    for url in urls {
        let said = match Config::parse(&format!("[store]\nurl = '''{url}'''")) {
            Ok(config) => format!("{:?}", config.diagnostics()),
            Err(error) => error.to_string(),
        };
        assert!(!said.contains(PASSWORD), "{url:?}: {said}");
    }
});
