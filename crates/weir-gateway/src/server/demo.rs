//! Bare `weir`: the real gateway, in front of an upstream of its own.

use std::{convert::Infallible, io::Write, path::Path, time::Duration};

use http::Response;
use http_body_util::Full;
use hyper::body::Bytes;
use tower_weir::{BoxError, config::Config};

use super::{
    listener::Listener,
    serve::Gateway,
    settings::{self, Settings},
};
use crate::{console::fresh_token, lifetime::Lifetime};

pub(crate) async fn run(listen: &str) -> Result<(), BoxError> {
    let listen = settings::address(listen)?;
    let upstream = Listener::bind(([127, 0, 0, 1], 0).into())?;
    let token = fresh_token()?;
    let config = Config::parse(&format!(
        "listen = '{listen}'\nupstream = 'http://{}'\n[[limit]]\nname = 'demo'\nrate = '10/min'\n\
         [console]\nlisten = '127.0.0.1:0'\ntoken = '{token}'\n",
        upstream.address
    ))?;
    let hello =
        async |_| Ok::<_, Infallible>(Response::new(Full::new(Bytes::from("Hello from behind the weir.\n"))));
    upstream.serve(&Lifetime::default(), move |_| hyper::service::service_fn(hello));

    let gateway = Gateway::start(&Settings::read(config, Path::new(""))?).await?;
    let _ = writeln!(
        std::io::stdout(),
        "Each client gets 10 requests a minute. Run this 11 times:\n\n    curl -i http://{}/\n",
        gateway.frontends.addresses[0]
    );
    if let Some((_, address)) = &gateway.frontends.console {
        let _ = writeln!(
            std::io::stdout(),
            "See who is being refused in the console:\n\n    http://{address}/#token={token}\n"
        );
    }
    gateway.run_until_stopped(Duration::ZERO, Duration::from_secs(1)).await
}
