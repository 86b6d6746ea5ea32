//! Parses Kubernetes resource quantities, such as `250m`, `1.5Gi` and `12e6`.

/// An amount in thousandths, rounded up as Kubernetes rounds it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount(u128);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a resource quantity")]
pub struct InvalidQuantity(String);

impl Amount {
    /// Parses a size that a person typed, and returns it in bytes. The size is a quantity, which
    /// may end in `B` as in `100MB` and `16MiB`.
    pub fn parse_size(text: &str) -> Option<i64> {
        let text = text.trim().replace(' ', "");
        let quantity = text.strip_suffix('B').unwrap_or(&text);
        let quantity = quantity
            .strip_suffix('K')
            .map_or(quantity.to_owned(), |number| format!("{number}k"));
        // As a quantity, `100m` is a tenth of a byte. Nobody means that.
        quantity
            .parse()
            .ok()
            .map(Self::units)
            .filter(|_| !quantity.ends_with(['n', 'u', 'm']))
    }

    pub fn millis(self) -> i64 {
        self.0.try_into().unwrap_or(i64::MAX)
    }

    pub fn units(self) -> i64 {
        self.0.div_ceil(1000).try_into().unwrap_or(i64::MAX)
    }

    pub fn is_zero(self) -> bool {
        self.0 == 0
    }
}

impl std::str::FromStr for Amount {
    type Err = InvalidQuantity;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(text.strip_prefix('+').unwrap_or(text))
            .map(Self)
            .ok_or_else(|| InvalidQuantity(text.to_owned()))
    }
}

fn parse(text: &str) -> Option<u128> {
    let (number, suffix) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    // The digits are kept one by one, the lowest first, because there may be more than any integer holds.
    let digits = whole.chars().chain(fraction.chars()).rev();
    let mut digits: Vec<u32> = digits
        .map(|digit| digit.to_digit(10))
        .collect::<Option<_>>()?;
    digits.first()?;
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
    let (kibis, tens) = if let Some(index) = position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        (index + 1, 0)
    } else if let Some(index) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        (0, 3 * index as i64 - 9)
    } else {
        (
            0,
            suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into(),
        )
    };
    let tens = tens + 3 - fraction.len() as i64;
    (0..kibis).for_each(|_| multiply(&mut digits, 1024));
    let dropped = usize::try_from(-tens).unwrap_or(0).min(digits.len());
    let (below_one, kept) = digits.split_at(dropped);
    let value = (kept.iter().rev()).fold(0_u128, |sum, digit| {
        sum.saturating_mul(10).saturating_add((*digit).into())
    });
    let value = value.saturating_mul(10_u128.saturating_pow(tens.clamp(0, 64) as u32));
    Some(value.saturating_add(below_one.iter().any(|digit| *digit > 0).into()))
}

fn multiply(digits: &mut Vec<u32>, factor: u32) {
    let mut carry = 0;
    for digit in digits.iter_mut() {
        let product = *digit * factor + carry;
        (*digit, carry) = (product % 10, product / 10);
    }
    while carry > 0 {
        digits.push(carry % 10);
        carry /= 10;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_notation_is_read() {
        for (text, millis, units) in [
            ("250m", 250, 1),
            ("2", 2000, 2),
            ("0.1", 100, 1),
            ("1n", 1, 1),
            ("1.5Ki", 1_536_000, 1536),
            ("12e3", 12_000_000, 12_000),
            ("1E-2", 10, 1),
            ("1E", i64::MAX, 1_000_000_000_000_000_000),
            ("0", 0, 0),
            (
                ".666666666666666666666666666666666665Gi",
                715_827_882_667,
                715_827_883,
            ),
            ("1.0000000000000000000000000000000000000000000001", 1001, 2),
        ] {
            let amount: Amount = text.parse().unwrap();
            assert_eq!((amount.millis(), amount.units()), (millis, units), "{text}");
        }
        for text in ["", "Mi", "1MB", "-1", "1.2.3", "1e"] {
            assert!(text.parse::<Amount>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_size_may_be_written_with_a_b() {
        for text in [
            "100MB",
            "1e8",
            "100M",
            " 100 MB",
            "100000KB",
            "0.1GB",
            "100000000B",
        ] {
            assert_eq!(Amount::parse_size(text), Some(100_000_000), "{text}");
        }
        assert_eq!(
            ["16MiB", "100m", "B"].map(Amount::parse_size),
            [Some(16 << 20), None, None]
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(1000))]
        #[test]
        fn notations_of_one_amount_agree(n in 0_u64..1 << 30) {
            let parse = |text: String| text.parse::<Amount>().unwrap();
            prop_assert_eq!(parse(format!("{n}Mi")), parse((n << 20).to_string()));
            prop_assert_eq!(parse(format!("{n}m")), parse(format!("{}.{:03}", n / 1000, n % 1000)));
            prop_assert_eq!(parse(format!("{n}G")), parse(format!("{n}e9")));
        }

        #[test]
        fn units_are_millis_rounded_up(text in "[0-9.]{0,45}[eEKMGimn+-]{0,2}[0-9]{0,11}") {
            if let Ok(amount) = text.parse::<Amount>() {
                prop_assert!(amount.units() <= amount.millis() && (amount.units() == 0) == amount.is_zero());
            }
        }
    }
}
