//! What a tenant can name or write gains them nothing, with the chart's default values.

mod load;
mod namespaces;
