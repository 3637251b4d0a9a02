//! The allowance from which the functions of one sync's templates pay.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gotmpl::Value;

use super::functions;

/// Bytes that all calls together may read and make.
const ALLOWANCE: usize = 64 << 20;
const MAX_VALUE: usize = 4 << 20;
const MAX_DEPTH: usize = 64;
const CALL_COST: usize = 256;
const TIME: Duration = Duration::from_secs(5);

/// Fixed phrases, so that no value can reach a message.
pub(super) type Outcome<T> = Result<T, &'static str>;

pub(super) struct Meter {
    spent: AtomicUsize,
    started: Instant,
}

impl Default for Meter {
    fn default() -> Self {
        Self { spent: AtomicUsize::new(0), started: Instant::now() }
    }
}

impl Meter {
    pub(super) fn call(&self, name: &str, arguments: &[Value]) -> Outcome<Value> {
        self.check_time()?;
        self.pay(CALL_COST + weight(arguments)?)?;
        let result = functions::call(name, arguments, self)?;
        self.pay(weight(std::slice::from_ref(&result))?)?;
        Ok(result)
    }

    pub(super) fn pay(&self, bytes: usize) -> Outcome<()> {
        if self.spent.fetch_add(bytes, Relaxed) + bytes > ALLOWANCE {
            Err("the templates do too much work")
        } else {
            Ok(())
        }
    }

    pub(super) fn check_time(&self) -> Outcome<()> {
        if self.started.elapsed() > TIME { Err("the templates take over 5 s") } else { Ok(()) }
    }
}

/// Refuses to make `count` pieces of `each` bytes, before they are made.
pub(super) fn affordable(count: usize, each: usize) -> Outcome<()> {
    if count.saturating_mul(each) > MAX_VALUE { Err("a value is too large") } else { Ok(()) }
}

/// Roughly the size of `values` written out. A list can hold another many times over at no cost in memory.
pub(super) fn weight(values: &[Value]) -> Outcome<usize> {
    fn add(value: &Value, depth: usize, sum: &mut usize) -> Outcome<()> {
        *sum += 16 + value.as_str().map_or(0, str::len);
        affordable(1, if depth > MAX_DEPTH { usize::MAX } else { *sum })?;
        match value {
            Value::List(items) => items.iter().try_for_each(|item| add(item, depth + 1, sum)),
            Value::Map(fields) => fields.iter().try_for_each(|(key, value)| {
                *sum += key.len();
                add(value, depth + 1, sum)
            }),
            _ => Ok(()),
        }
    }
    let mut sum = 0;
    values.iter().try_for_each(|value| add(value, 0, &mut sum)).map(|()| sum)
}
