"""One PTX instruction, with its operands as C++ expressions."""

from dataclasses import dataclass

TYPES = {"f32": "float", "f16": "half", "f16x2": "half2", "bf16": "nv_bfloat16", "bf16x2": "nv_bfloat162"}
TYPES |= {"tf32": "uint32_t", "pred": "bool"}
TYPES |= {f"{kind}{n}": f"{'' if kind == 's' else 'u'}int{n}_t" for kind in "bus" for n in (8, 16, 32, 64)}


@dataclass
class Instruction:
    opcode: str
    operands: list[list[str]]  # C++ expressions; several where PTX has {a, b}
    predicates: set[str]

    @property
    def types(self) -> list[str]:
        return [TYPES[part] for part in self.opcode.split(".") if part in TYPES]

    def scalar(self, index: int) -> str:
        return self.operands[index][0]

    def value(self, index: int, ctype: str = "uint32_t", lane: int = 0) -> str:
        return f"bits<{ctype}>({self.operands[index][lane]})"

    def words(self, index: int) -> str:
        return "emu::Words{" + ", ".join(f"bits<uint32_t>({each})" for each in self.operands[index]) + "}"

    def pointer(self, index: int, shared: bool = True) -> str:
        address = self.operands[index][0]
        return f"emu::shared + uint32_t({address})" if shared else f"(char*)({address})"

    def set(self, value: str) -> str:
        return f"assign({self.operands[0][0]}, {value});"

    def set_words(self, words: str) -> str:
        return f"auto w_ = {words}; " + " ".join(f"assign({d}, w_.at[{i}]);" for i, d in enumerate(self.operands[0]))
