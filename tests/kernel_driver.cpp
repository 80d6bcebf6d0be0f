// Runs the fused kernel on files, so that a sanitizer can watch it without Python.
// Arguments: entry output_size batch height width scale blocks threads
#include <fstream>
#include <map>
#include <string>

#include "../lmlt_arch/engine/cpu/kernel/kernel.cpp"

static std::vector<float> read_floats(const char* name) {
  std::ifstream file(name, std::ios::binary | std::ios::ate);
  std::vector<float> values(size_t(file.tellg()) / sizeof(float));
  file.seekg(0).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(float));
  return values;
}

int main(int, char** argv) {
  const std::map<std::string, int (*)(const Job*)> entries{
      {"run_lmlt", run_lmlt}, {"run_escanet", run_escanet}, {"convolve", convolve},
      {"attend", attend},     {"attend_backward", attend_backward}, {"convolve_backward", convolve_backward}};
  const auto number = [&](int i) { return std::stoi(argv[i]); };
  const std::vector<float> weights = read_floats("weights"), input = read_floats("input");
  const std::vector<float> gradient = read_floats("gradient");
  std::vector<float> output(number(2), NAN);
  const Job job{weights.data(), input.data(), output.data(), number(3), number(4),
                number(5),      number(6),    number(7),     number(8), gradient.data()};
  const int status = entries.at(argv[1])(&job);
  std::ofstream("output", std::ios::binary)
      .write(reinterpret_cast<char*>(output.data()), output.size() * sizeof(float));
  return status;
}
