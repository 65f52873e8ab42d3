//! The same layer on a tonic server. A method is a path: `/package.Service/Method`.

use tonic::transport::{Server, server::TcpIncoming};
use tower_weir::{BoxError, Quota, RateLimitLayer, Rule, Rules};

/// An empty gRPC message, sent by hand so that trying this needs no gRPC client.
const TRY_THIS: &str = "head -c 5 /dev/zero | curl -i --http2-prior-knowledge -H 'content-type: application/grpc' \
                        --data-binary @- -o - http://ADDRESS/grpc.health.v1.Health/Check";

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let limiter = weir_examples::limiter()?;
    let rules = Rules::builder()
        .rule(Rule::new("all", Quota::per_second(100)))
        .route("/grpc.health.v1.Health/Check", Rule::new("check", Quota::per_minute(3)))
        .build()?;
    let (_reporter, health) = tonic_health::server::health_reporter();

    Server::builder()
        .layer(RateLimitLayer::new(limiter.clone(), rules))
        .add_service(health)
        .serve_with_incoming_shutdown(
            TcpIncoming::from(weir_examples::listen(TRY_THIS).await?),
            weir_examples::stopped()?,
        )
        .await?;
    limiter.flush().await;
    Ok(())
}
