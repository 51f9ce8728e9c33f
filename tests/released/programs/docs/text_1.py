from forerun.formats.gguf import GGUFFile
from forerun.text import ChatTemplate, TextStream, Tokenizer

file = GGUFFile(path)
tokenizer = Tokenizer(file)
ids = tokenizer.encode("Hello", add_special=True)
tokenizer.decode(ids)  # "Hello"
ChatTemplate.of(file, tokenizer).encode([{"role": "user", "content": "Hi"}])
