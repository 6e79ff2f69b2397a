//! A client whose connections can all be dropped at once.
//!
//! An apiserver that freezes leaves them open. Each call on one would wait out its own deadline,
//! though a new connection may lead to an apiserver that works.

use std::sync::Arc;

use arc_swap::ArcSwap;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use kube::Client;
use kube::client::Body;
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use super::transport::Server;
use crate::k8s::ApiError;

#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    server: Arc<Server>,
    /// The current client, and a token that cancels all of its calls.
    pool: Arc<ArcSwap<(Client, CancellationToken)>>,
}

const DROPPED: &str = "the guard dropped its connections, since the apiserver had gone silent";

impl Connection {
    pub(super) fn new(server: Server) -> Result<Self, ApiError> {
        let first = (server.client()?, CancellationToken::new());
        let pool = Arc::new(ArcSwap::from_pointee(first));
        let shared = pool.clone();
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let (client, dropped) = (**shared.load()).clone();
            async move {
                let response =
                    dropped.run_until_cancelled(client.send(request)).await.ok_or(DROPPED)??;
                let ending = dropped.clone();
                let error =
                    stream::once(async move { ending.is_cancelled().then(|| Err(DROPPED.into())) });
                Ok::<_, BoxError>(response.map(|body| {
                    let frames = BodyStream::new(body).map_err(BoxError::from);
                    let frames = frames.take_until(dropped.cancelled_owned());
                    StreamBody::new(frames.chain(error.filter_map(std::future::ready)))
                }))
            }
        });
        Ok(Self { client: Client::new(service, "default"), server: server.into(), pool })
    }

    pub fn reconnect(&self) {
        match self.server.client() {
            Ok(client) => self.pool.swap(Arc::new((client, CancellationToken::new()))).1.cancel(),
            Err(error) => tracing::warn!(%error, "cannot reconnect to the apiserver"),
        }
    }
}
