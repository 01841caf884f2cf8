//! NVIDIA's devices, through NVML. Only calls that take microseconds are made at each poll.

use nvml_wrapper::enum_wrappers::device::{Clock, Sampling, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, Nvml};

use super::Vendor;
use crate::model::{DeviceInfo, MILLISECOND, Nanos, Reading, SECOND};

/// `NVML_FI_DEV_POWER_INSTANT`. The plain power call is a mean over a second on recent cards.
const INSTANT_POWER: u32 = 186;
const INSTANT_POWER_WINDOW: Nanos = 100 * MILLISECOND;
const USUAL_UTILIZATION_WINDOW: Nanos = 200 * MILLISECOND;

pub struct Nvidia {
    nvml: Nvml,
    with_instant_power: Vec<u32>,
}

impl Nvidia {
    pub fn open() -> Result<Self, String> {
        let nvml = Nvml::init().map_err(|error| match error {
            NvmlError::LibloadingError(_) => {
                "libnvidia-ml.so.1 was not found (it comes with NVIDIA's driver; a container needs --gpus)"
                    .to_owned()
            }
            error => format!("NVML did not start ({error})"),
        })?;
        Ok(Self { nvml, with_instant_power: Vec::new() })
    }
}

impl Vendor for Nvidia {
    fn devices(&mut self) -> Result<Vec<DeviceInfo>, String> {
        let count = self.nvml.device_count().map_err(|error| error.to_string())?;
        let mut devices = Vec::new();
        for index in 0..count {
            let device = self.nvml.device_by_index(index).ok();
            let device = device.as_ref();
            let is_instant = device.and_then(instant_power).is_some();
            self.with_instant_power.extend(is_instant.then_some(index));
            devices.push(DeviceInfo {
                index,
                uuid: device.and_then(|device| device.uuid().ok()),
                name: device.and_then(|device| device.name().ok()),
                memory_total_bytes: device
                    .and_then(|device| device.memory_info().ok())
                    .map(|memory| memory.total),
                utilization_window: device.and_then(utilization_window).unwrap_or(USUAL_UTILIZATION_WINDOW),
                power_window: if is_instant { INSTANT_POWER_WINDOW } else { SECOND },
            });
        }
        Ok(devices)
    }

    fn read(&mut self, index: u32) -> Result<Reading, String> {
        let device = self.nvml.device_by_index(index).map_err(|error| error.to_string())?;
        let reading = Reading {
            utilization_percent: figure(device.utilization_rates())?.map(|rates| rates.gpu),
            memory_used_bytes: figure(device.memory_info())?.map(|memory| memory.used),
            power_mw: match self.with_instant_power.contains(&index) {
                true => instant_power(&device),
                false => figure(device.power_usage())?,
            },
            temperature_c: figure(device.temperature(TemperatureSensor::Gpu))?,
            sm_clock_mhz: figure(device.clock_info(Clock::SM))?,
            throttle: figure(device.current_throttle_reasons())?.map(|reasons| reasons.bits()),
        };
        // A container that loses its device nodes gets "unknown error" from every call.
        if reading == Reading::default() {
            Err("it reports no figure at all".to_owned())
        } else {
            Ok(reading)
        }
    }
}

fn figure<T>(read: Result<T, NvmlError>) -> Result<Option<T>, String> {
    use NvmlError::{DriverNotLoaded, GpuLost, LibRmVersionMismatch, ResetRequired, Uninitialized};
    match read {
        Ok(value) => Ok(Some(value)),
        Err(error @ (GpuLost | Uninitialized | DriverNotLoaded | LibRmVersionMismatch | ResetRequired)) => {
            Err(error.to_string())
        }
        Err(_) => Ok(None),
    }
}

fn instant_power(device: &Device<'_>) -> Option<u32> {
    match device.field_values_for(&[FieldId(INSTANT_POWER)]).ok()?.pop()?.ok()?.value.ok()? {
        SampleValue::U32(milliwatts) => Some(milliwatts),
        SampleValue::U64(milliwatts) => milliwatts.try_into().ok(),
        SampleValue::I64(_) | SampleValue::F64(_) => None,
    }
}

/// It differs by product, from 1/6 s to 1 s, and shows in the spacing of the driver's samples.
fn utilization_window(device: &Device<'_>) -> Option<Nanos> {
    let samples = device.samples(Sampling::GpuUtilization, None).ok()?;
    let mut micros: Vec<_> =
        samples.windows(2).map(|pair| pair[1].timestamp.saturating_sub(pair[0].timestamp)).collect();
    micros.sort_unstable();
    Some(micros.get(micros.len() / 2)?.saturating_mul(1000))
        .filter(|window| (100 * MILLISECOND..=SECOND).contains(window))
}
