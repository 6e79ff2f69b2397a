//! The address of each apiserver, behind whatever balances them.

use std::net::{IpAddr, SocketAddr};

use kube::Client;
use kube::api::ListParams;

use super::api::{ENDPOINT_SLICE, Partial, api};
use super::{ApiError, within};
use crate::model::objects::EndpointSlice;

pub async fn list(client: &Client) -> Result<Vec<SocketAddr>, ApiError> {
    // The apiservers keep this one themselves.
    let own = ListParams::default().fields("metadata.name=kubernetes");
    let slices = api::<Partial<EndpointSlice>>(client, ENDPOINT_SLICE, "default");
    let Some(slice) = within(10, slices.list(&own)).await?.items.pop() else {
        return Ok(Vec::new());
    };
    let port = slice.object.ports.first().and_then(|port| u16::try_from(port.port?).ok());
    let ips = slice
        .object
        .endpoints
        .iter()
        .filter_map(|endpoint| endpoint.addresses.first()?.parse::<IpAddr>().ok());
    Ok(ips.filter_map(|ip| Some((ip, port?).into())).collect())
}
