//! The allowance from which the functions of one sync's templates pay.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gotmpl::Value;
use parking_lot::Mutex;

use super::functions;
use super::held::Held;

/// Bytes that all calls together may read and make.
const ALLOWANCE: usize = 128 << 20;
pub(super) const MAX_VALUE: usize = 4 << 20;
pub(super) const TOO_LARGE: &str =
    "a value is too large: it may take 4 MiB, with 64 bytes for each item; work on smaller parts";
pub(super) const TOO_DEEP: &str = "a value is nested more than 64 levels deep: flatten it";
/// What an item of a list or a field of a map weighs, beside its text.
pub(super) const ITEM: usize = 64;
const MAX_DEPTH: usize = 64;
const CALL_COST: usize = 256;
const TIME: Duration = Duration::from_secs(5);

/// Fixed phrases, so that no value can reach a message.
pub(super) type Outcome<T> = Result<T, &'static str>;

pub(super) struct Meter {
    spent: AtomicUsize,
    started: Instant,
    pub(super) held: Mutex<Held>,
}

impl Default for Meter {
    fn default() -> Self {
        Self { spent: AtomicUsize::new(0), started: Instant::now(), held: Mutex::default() }
    }
}

impl Meter {
    pub(super) fn call(&self, name: &str, arguments: &[Value]) -> Outcome<Value> {
        self.check_time()?;
        self.pay(CALL_COST + weight(arguments)?)?;
        let result = functions::call(name, arguments, self)?;
        self.pay(weight(std::slice::from_ref(&result))?)?;
        self.held.lock().add(&result)?;
        Ok(result)
    }

    pub(super) fn pay(&self, bytes: usize) -> Outcome<()> {
        if self.spent.fetch_add(bytes, Relaxed) + bytes > ALLOWANCE {
            return Err(
                "the templates read and make more than 128 MiB in all: call fewer functions on large values",
            );
        }
        Ok(())
    }

    pub(super) fn check_time(&self) -> Outcome<()> {
        if self.started.elapsed() > TIME {
            return Err(
                "the templates and rewrites take over 5 s: simplify them, or split the ExternalSecret",
            );
        }
        Ok(())
    }
}

/// Refuses to make `count` pieces of `each` bytes, before they are made.
pub(super) fn affordable(count: usize, each: usize) -> Outcome<()> {
    if count.saturating_mul(each) > MAX_VALUE { Err(TOO_LARGE) } else { Ok(()) }
}

/// Roughly the size of `values` written out. A list can hold another many times over at no cost in memory.
pub(super) fn weight(values: &[Value]) -> Outcome<usize> {
    weigh(values, str::len)
}

/// The same, if each byte that is no letter or digit is written as an escape.
pub(super) fn escaped_weight(values: &[Value]) -> Outcome<usize> {
    weigh(values, |text| text.len() + 5 * text.bytes().filter(|byte| !byte.is_ascii_alphanumeric()).count())
}

fn weigh(values: &[Value], length: fn(&str) -> usize) -> Outcome<usize> {
    fn add(value: &Value, length: fn(&str) -> usize, depth: usize, sum: &mut usize) -> Outcome<()> {
        if depth > MAX_DEPTH {
            return Err(TOO_DEEP);
        }
        *sum += ITEM + value.as_str().map_or(0, length);
        affordable(1, *sum)?;
        match value {
            Value::List(items) => items.iter().try_for_each(|item| add(item, length, depth + 1, sum)),
            Value::Map(fields) => fields.iter().try_for_each(|(key, value)| {
                *sum += length(key);
                add(value, length, depth + 1, sum)
            }),
            _ => Ok(()),
        }
    }
    let mut sum = 0;
    values.iter().try_for_each(|value| add(value, length, 0, &mut sum)).map(|()| sum)
}
