//! The incidents, on real kubelets. `make e2e` runs these.

mod cold_start;
mod day_two;
mod dead_on_everything;
mod doctor;
mod gmsa;
mod image;
mod inserted;
mod lab;
mod rancher;
mod record;
mod release_files;
mod repair;
mod ring;
mod standby;
mod too_late;
mod tutorial;
