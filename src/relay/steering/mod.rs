//! Steering: sending the connections that would reach cloudcore's cloudStream to a gateway instead.

mod plan;
mod watches;

pub(super) use plan::{Entrance, Exit, Steering};
pub(crate) use watches::SteeringPolicy;
pub(super) use watches::{Plans, SteeringWatch};
