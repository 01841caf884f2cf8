//! Short forms for the names of the usual attributes, which would be most of a stored span.
//!
//! A form is stored, so it never changes, and a new one needs a new schema version: an older
//! gpuspan would show it as it is. Every real name has a dot, and is stored whole if it is not here.

use serde::{Serialize, Serializer};

use crate::model::{AttributeMap, Attributes, Detail, StoredSpan, attr};

macro_rules! forms {
    ($($name:ident $short:literal)*) => {
        fn short(name: &str) -> &str {
            match name {
                $(attr::$name => $short,)*
                other => other,
            }
        }

        fn long(key: String) -> String {
            match key.as_str() {
                $($short => attr::$name.to_owned(),)*
                _ => key,
            }
        }
    };
}

forms! {
    METHOD "a" ROUTE "b" STATUS_CODE "c" URL_SCHEME "d" URL_PATH "e" URL_QUERY "f" SERVER_ADDRESS "g"
    SERVER_PORT "h" CLIENT_ADDRESS "i" PEER_ADDRESS "j" PEER_PORT "k" PROTOCOL_VERSION "l" USER_AGENT "m"
    REQUEST_BODY_SIZE "n" RESPONSE_BODY_SIZE "o" JOB "p" OUTCOME "q" LABEL "r" CONCURRENT_REQUESTS "s"
    RPC_SYSTEM "t" RPC_METHOD "u" RPC_STATUS_CODE "v"

    DEVICE_INDEX "A" DEVICE_UUID "B" DEVICE_NAME "C" UTILIZATION_MEAN "D" UTILIZATION_MAX "E"
    DEVICE_MEMORY_PEAK "F" DEVICE_MEMORY_TOTAL "G" POWER_MEAN_W "H" TEMPERATURE_MAX_C "I"
    SM_CLOCK_MIN_MHZ "J" THROTTLE_REASONS "K" SM_ACTIVITY "L" TENSOR_ACTIVITY "M" BANDWIDTH_ACTIVITY "N"
    ENERGY_J "O" IDLE_ENERGY_J "P" GPU_TIME_MS "Q" GPU_TIME_METHOD "R" COST "S" KERNEL_COUNT "T"
    COPY_TIME_MS "U" COPY_BYTES "V" WAIT_MS "W" COPY_WAIT_MS "X" WAIT_CAUSED_MS "Y" BUSY_MS "Z"
}

/// Serializes them under their short names.
pub struct Short<'a>(pub &'a Attributes);

impl Serialize for Short<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.0.iter().map(|(name, value)| (short(name), value)))
    }
}

pub fn lengthen(mut detail: Detail) -> Detail {
    fn names(attributes: &mut AttributeMap) {
        *attributes = std::mem::take(attributes).into_iter().map(|(key, value)| (long(key), value)).collect();
    }
    fn whole(span: &mut StoredSpan) {
        names(&mut span.attributes);
        span.children.iter_mut().for_each(whole);
    }
    names(&mut detail.attributes);
    detail.children.iter_mut().chain(&mut detail.events).for_each(whole);
    detail.links.iter_mut().for_each(|link| names(&mut link.attributes));
    detail
}
